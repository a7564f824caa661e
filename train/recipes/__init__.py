"""Training a retention head on recorded sessions."""
