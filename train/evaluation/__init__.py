"""How much a policy forgets: recorded sessions replayed through the engine, beside the full cache."""
