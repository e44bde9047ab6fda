"""Models, adapters and resume state on disk."""
