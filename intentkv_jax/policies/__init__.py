"""Retention policies. A `Policy` only scores its `Candidates`, and `selection` decides what is evicted.

Each policy has a file here, and a line in `registry`. The learned ones have a `RetentionHead` for one of `networks/`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from intentkv_jax.policies.base import Candidates, Policy, RowPolicy, RowScores, Scores

__all__ = ["Candidates", "Policy", "RowPolicy", "RowScores", "Scores"]


def __getattr__(name: str) -> Any:
    """These import jax, which a command that only lists the registry should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("intentkv_jax.policies.base"), name)
