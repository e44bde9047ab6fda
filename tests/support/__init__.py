"""Tiny models, data and oracles that the tests share."""
