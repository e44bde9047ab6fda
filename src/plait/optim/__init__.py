"""The update: parameter groups, schedules, clipping and loss scaling."""
