"""Benchmarks. Each drives the same `Engine` that users call."""
