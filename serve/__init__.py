"""The `intentkv` command. `cli` imports `http` and `batch`, and those two share the wire formats in `api`."""
