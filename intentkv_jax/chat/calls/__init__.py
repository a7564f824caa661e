"""The ways in which models write tool calls. Each format is one file, and one line in `registry`."""
