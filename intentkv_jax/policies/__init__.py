"""Retention policies. A policy only scores; `selection` decides what is evicted."""

from intentkv_jax.policies.base import Candidates, Policy
from intentkv_jax.policies.full import Full
from intentkv_jax.policies.paper_rule import PaperRule
from intentkv_jax.policies.streaming import Streaming

BY_NAME: dict[str, type[Policy]] = {policy.name: policy for policy in (PaperRule, Streaming, Full)}

__all__ = ["BY_NAME", "Candidates", "Full", "PaperRule", "Policy", "Streaming"]
