"""Layer kinds. Each owns its maths, sharding, initialisation and FLOP count."""
