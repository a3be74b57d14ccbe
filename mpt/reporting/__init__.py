"""What a run shows: metrics, the console, logs, trackers and the report."""
