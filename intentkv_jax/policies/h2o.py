"""H2O (Zhang et al., 2023): the rows that have received most attention so far, and the newest."""

from dataclasses import dataclass

import jax.numpy as jnp

from intentkv_jax.policies.base import Candidates, Policy, Scores
from intentkv_jax.policies.statistics import AttentionReceived


@dataclass(frozen=True)
class H2O(Policy):
    name = "h2o"
    one_kept_set = True
    recent: float = 0.5
    """The share of the budget that goes to the newest rows."""

    @property
    def statistic(self) -> AttentionReceived:
        return AttentionReceived()

    def score(self, candidates: Candidates) -> Scores:
        newest = candidates.logical >= candidates.history_end - self.recent * candidates.place.budget
        return jnp.where(newest, jnp.inf, candidates.best_row(jnp.asarray(candidates.statistic)))
