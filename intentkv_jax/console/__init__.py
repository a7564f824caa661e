"""What the commands of `train` and `serve` share. Nothing here imports jax."""
