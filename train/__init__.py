"""Training and evaluation of retention policies."""
