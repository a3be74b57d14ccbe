"""The training loop and its jobs."""
