"""StreamingLLM (Xiao et al., 2024): the attention sink, which every policy keeps, and the newest rows."""

from dataclasses import dataclass

import jax.numpy as jnp

from intentkv_jax.policies.base import Candidates, Policy, Scores


@dataclass(frozen=True)
class Streaming(Policy):
    name = "streaming"
    one_kept_set = True

    def score(self, candidates: Candidates) -> Scores:
        return candidates.logical.astype(jnp.float32)
