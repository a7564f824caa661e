"""Retention policies. A policy only scores; `selection` decides what is evicted."""

from intentkv_jax.policies.base import Candidates, Policy, Scores

__all__ = ["Candidates", "Policy", "Scores"]
