"""A run's output folder: the checkpoint format, saving, resuming, export and conversion."""
