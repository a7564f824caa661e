"""The networks behind the learned policies."""
