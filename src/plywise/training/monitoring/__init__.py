"""Episode statistics, metrics logging and the progress display."""
