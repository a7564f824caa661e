"""IntentKV's Phase 1 (Li, Lou and Li, 2026): the rule score of equation 3, with one kept set for all heads."""

from dataclasses import dataclass

from intentkv_jax.policies.base import Candidates, Policy, Scores
from intentkv_jax.policies.statistics import QueryMemory


@dataclass(frozen=True)
class PaperRule(Policy):
    name = "paper-rule"
    one_kept_set = True

    @property
    def statistic(self) -> QueryMemory:
        return QueryMemory()

    def score(self, candidates: Candidates) -> Scores:
        return candidates.best_row(candidates.sum_heads(candidates.rule()))
