"""The `intentkv` command: the batch runner, the HTTP server, and the parser and reply builder that they share."""
