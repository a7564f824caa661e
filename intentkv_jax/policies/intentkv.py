"""The default policy: for each head, a learned residual plus the QueryMemory rule, under one budget for all heads."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from intentkv_jax.policies.base import Candidates, RowPolicy, RowScores
from intentkv_jax.policies.networks import intentkv as network
from intentkv_jax.policies.retention_head import RetentionHead
from intentkv_jax.policies.statistics import QueryMemory

MIN_ATTENTION = 0.012
"""An automatic budget keeps the pages whose rows are predicted to get this much attention, on average."""
MAX_GUARD_ROWS = 32
"""The newest rows, and the task's first, are kept whatever the head says: this many, or a sixteenth of the budget."""


@dataclass(frozen=True)
class IntentKV(RowPolicy):
    name = "intentkv"
    annotates = True
    calibrated = True
    head: RetentionHead
    off: frozenset[str] = frozenset()
    """The parts to ablate."""

    @property
    def statistic(self) -> QueryMemory:
        return QueryMemory()

    @property
    def params(self) -> Any:
        return self.head.params

    def summarise(
        self, params: Any, layers: slice, inputs: Float[Array, "tokens layers hidden"]
    ) -> Float[Array, "tokens layers _"]:
        return network.products(params, network.normalise(inputs), layers)

    def annotate(self, params: Any, summaries: Float[Array, "tokens layers _"]) -> Float[Array, "tokens heads"]:
        return network.residual(params, summaries)

    def score_rows(self, candidates: Candidates) -> RowScores:
        c, place, positions = candidates, candidates.place, candidates.positions()
        terms = network.terms(c.params, c.head[:, None, None], c.rule(), place.input_start - positions)
        terms["residual"] = c.residuals()
        scores = sum((term for part, term in terms.items() if part not in self.off), jnp.zeros(positions.shape))
        scores -= math.log(MIN_ATTENTION)
        if "per-head" in self.off:
            scores = jnp.log(c.sum_heads(jnp.exp(scores)) / c.heads)[c.logical]

        guard = jnp.minimum(place.budget * c.page_size // 16, MAX_GUARD_ROWS)
        protected = {
            "newest": positions >= c.history_end * c.page_size - guard,
            "task": (positions >= place.task_start)
            & (positions < jnp.minimum(place.task_start + guard, place.task_end)),
        }
        for part, rows in protected.items():
            scores = scores if part in self.off else jnp.where(rows, jnp.inf, scores)
        return scores
