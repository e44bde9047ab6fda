"""Ranks, and how tokens, weights and layers are divided among them."""
