"""Objectives turn the model's final states into a loss and metrics."""
