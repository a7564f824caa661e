"""What a policy is, and what it is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Array, Float, Int

from pallas_kernels import Backend, Pool


@dataclass(frozen=True)
class Candidates:
    """The full pages of one session's history that may be evicted, in blocks that each belong to one head."""

    pool: Pool
    pages: Int[Array, "blocks pages"]
    """Physical pages. Padding is the sentinel, and its scores are ignored."""
    logical: Int[Array, "blocks pages"]
    """Each page's place in the session. Padding has `max_columns`."""
    head: Int[Array, " blocks"]
    """layer * kv_heads + kv_head"""
    memory: Float[Array, "heads group dim"]
    """QueryMemory, with the current input in it. Zeros unless the policy sets `uses_memory`."""
    max_columns: int
    backend: Backend


@dataclass(frozen=True)
class Policy(ABC):
    """Fields are the policy's settings. Its `repr` is part of every prefix-cache key."""

    name: ClassVar[str]
    evicts: ClassVar[bool] = True
    uses_memory: ClassVar[bool] = False

    @abstractmethod
    def score(self, candidates: Candidates) -> Float[Array, "blocks pages"]:
        """How much each page is worth keeping. It runs under `jax.jit`.

        All heads compete for one budget. A score that is the same in every head gives one kept set.
        """
