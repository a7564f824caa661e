"""What a caller hands to the engine and gets back. Nothing here imports jax."""
