"""Continuous batching: which tokens run in the next step, and on which pages. It holds no device arrays."""
