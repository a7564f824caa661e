"""SnapKV (Li et al., 2024): what the last queries attend to, smoothed by a max-pool, and those queries' own rows."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from intentkv_jax.policies.base import Candidates, Policy, Scores
from intentkv_jax.policies.statistics import AttentionReceived


@dataclass(frozen=True)
class SnapKV(Policy):
    name = "snapkv"
    one_kept_set = True
    window: int = 32
    kernel: int = 7

    @property
    def statistic(self) -> AttentionReceived:
        return AttentionReceived(self.window)

    def score(self, candidates: Candidates) -> Scores:
        pooled = lax.reduce_window(candidates.statistic, -jnp.inf, lax.max, (self.kernel,), (1,), "SAME")
        in_window = jnp.arange(len(pooled)) >= candidates.place.input_end - self.window
        return candidates.best_row(jnp.where(in_window, jnp.inf, pooled))
