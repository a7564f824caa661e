"""IntentKV's Phase 1 (Li, Lou and Li, 2026): the rule score of equation 3, with one kept set for all heads."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from intentkv_jax.policies.base import Candidates, Policy
from pallas_kernels import rule_scores


@dataclass(frozen=True)
class PaperRule(Policy):
    name = "paper-rule"
    uses_memory = True

    def score(self, candidates: Candidates) -> Float[Array, "blocks pages"]:
        c = candidates
        attention = rule_scores(c.memory, c.pool, c.pages, c.head, c.backend)
        by_page = attention.reshape(c.pages.size, -1)
        rule = jax.ops.segment_sum(by_page, c.logical.reshape(-1), c.max_columns)
        return rule.max(axis=1)[c.logical]
