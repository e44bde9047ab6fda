"""Estimates of a layout's memory and time, from a model's config alone."""
