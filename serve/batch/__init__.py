"""`intentkv batch`: answer a JSONL file of requests, and resume after a kill."""
