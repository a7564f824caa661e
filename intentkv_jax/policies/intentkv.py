"""The default policy: for each head, a learned residual plus the QueryMemory rule, under one budget for all heads."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from intentkv_jax.policies.base import Candidates, Policy, Scores
from intentkv_jax.policies.networks import intentkv as network
from intentkv_jax.policies.retention_head import RetentionHead
from intentkv_jax.policies.statistics import QueryMemory

MIN_ATTENTION = 0.05
"""An automatic budget keeps the pages that are predicted to get this much attention."""


@dataclass(frozen=True)
class IntentKV(Policy):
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

    def score(self, candidates: Candidates) -> Scores:
        c, place, size = candidates, candidates.place, candidates.page_size
        age = place.input_start - (c.logical[..., None] * size + jnp.arange(size)[None, None])
        terms = network.terms(c.params, c.head[:, None, None], c.rule(), age)
        terms["residual"] = c.residuals()
        rows = sum((term for part, term in terms.items() if part not in self.off), jnp.zeros(age.shape))
        scores = rows.max(axis=2) - math.log(MIN_ATTENTION)
        if "per-head" in self.off:
            scores = jnp.log(c.sum_heads(jnp.exp(scores)) / c.heads)[c.logical]

        quarter, task = place.budget // 4, place.task_start // size
        protected = {
            "newest": c.logical >= c.history_end - quarter,
            "task": (c.logical >= task) & (c.logical < task + quarter) & (c.logical * size < place.task_end),
        }
        for part, pages in protected.items():
            scores = scores if part in self.off else jnp.where(pages, jnp.inf, scores)
        return scores
