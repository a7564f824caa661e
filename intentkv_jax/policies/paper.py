"""IntentKV's Phase 2 (Li, Lou and Li, 2026): the rule score plus the residual head of equations 4 to 6."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from intentkv_jax.policies.base import Candidates, Policy, Scores
from intentkv_jax.policies.networks.paper import Features, Residual
from intentkv_jax.policies.retention_head import RetentionHead
from intentkv_jax.policies.statistics import QueryMemory


@dataclass(frozen=True)
class Paper(Policy):
    name = "paper"
    one_kept_set = True
    reads_input = True
    head: RetentionHead
    off: frozenset[str] = frozenset()
    """The paper's ablations: any of memory, cross-attention and residual."""

    @property
    def statistic(self) -> QueryMemory:
        return QueryMemory(math.inf) if "memory" in self.off else QueryMemory()

    @property
    def params(self) -> Any:
        return self.head.params

    def score(self, candidates: Candidates) -> Scores:
        c = candidates
        rule = c.sum_heads(c.rule()).reshape(-1)
        if "residual" in self.off:
            return c.best_row(rule)
        keys = c.mean_keys()
        # Every head holds the same pages, so a session has at most this many live rows.
        most = -(-c.pages.size // c.heads)
        listed = jnp.flatnonzero(c.sum_heads(jnp.ones(c.pages.shape)), size=most, fill_value=c.max_columns)
        live = (listed[:, None] * c.page_size + jnp.arange(c.page_size)[None]).reshape(-1)
        in_input = (live >= c.place.input_start) & (live < c.place.input_end)
        memory = jnp.asarray(c.statistic).mean(axis=(0, 1))
        features = Features(keys[live], memory, rule[live], keys[live], in_input)
        scores = Residual(cross_attention="cross-attention" not in self.off).apply({"params": c.params}, features)
        return c.best_row(rule.at[live].set(scores, mode="drop"))
