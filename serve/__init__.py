"""The `intentkv` command and the batch runner."""
