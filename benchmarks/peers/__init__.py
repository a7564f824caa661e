"""Other engines and kernels, each at its best settings."""
