"""Files, checkpoints, progress bars and what every command line shares."""
