"""No eviction."""

from dataclasses import dataclass

from intentkv_jax.policies.streaming import Streaming


@dataclass(frozen=True)
class Full(Streaming):
    """The newest rows, with no limit on how many."""

    name = "full"
    evicts = False
