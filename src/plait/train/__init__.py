"""The engine, and the commands' work on top of it."""
