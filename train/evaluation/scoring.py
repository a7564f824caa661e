"""From final hidden states to each token's divergence and likelihood, one block of logits at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

BLOCK = 64

type Hidden = Float[np.ndarray, "n hidden"]


class Scores(NamedTuple):
    kl: Float[np.ndarray, " n"]
    nll: Float[np.ndarray, " n"]
    is_top: Bool[np.ndarray, " n"]


def score(logits: Callable[[Hidden], Array], hidden: Hidden, full: Hidden, targets: Int[np.ndarray, " n"]) -> Scores:
    """Row i of `hidden`, and of the full cache's `full`, predicts `targets[i]`."""
    scores = Scores(np.zeros(len(targets)), np.zeros(len(targets)), np.zeros(len(targets), bool))
    for start in range(0, len(targets), BLOCK):
        rows = np.arange(start, min(start + BLOCK, len(targets)))
        padded = np.resize(rows, BLOCK)
        ours = logits(hidden[padded])
        # Turns that fit the budget lose nothing, and the logits are a large part of a small model's cost.
        same = np.array_equal(hidden[rows], full[rows])
        theirs = ours if same else logits(full[padded])
        for whole, block in zip(scores, _compare(ours, theirs, targets[padded]), strict=True):
            whole[rows] = np.asarray(block)[: len(rows)]
    return scores


@jax.jit
def _compare(
    ours: Float[Array, "n vocab"], full: Float[Array, "n vocab"], targets: Int[Array, " n"]
) -> tuple[Array, Array, Array]:
    ours, full = jax.nn.log_softmax(ours), jax.nn.log_softmax(full)
    kl = jnp.maximum((jnp.exp(full) * (full - ours)).sum(axis=1), 0)
    return kl, -jnp.take_along_axis(ours, targets[:, None], axis=1)[:, 0], ours.argmax(axis=1) == targets
