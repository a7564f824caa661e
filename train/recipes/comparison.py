"""A trained head beside the model's default one, on the examples of sessions that training held out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from intentkv_jax.calibration.fit import PerHeadRecipe, row_scores
from intentkv_jax.calibration.targets import Examples
from train.evaluation.intervals import estimate

KEPT_SHARES = (1 / 16, 1 / 8, 1 / 4)
"""The budgets at which heads are compared, as shares of history."""
FEWEST_HELD_OUT = 3

_scores = jax.jit(row_scores)


def lost_attention(params: Any, examples: Examples) -> float:
    """The share of later replies' squared attention that goes to rows which this head would evict.

    The training loss would not do: it also rewards the scale of the scores, which a budget ignores.
    """
    scores, weights = _score_all(params, examples), np.square(examples.attention, dtype=float)
    lost = 0.0
    for point in np.unique(examples.future):  # Each prune point has its own count of tokens to come.
        seen = examples.future == point
        ranked = weights[seen].ravel()[np.argsort(-scores[seen].ravel(), kind="stable")]
        lost += sum(ranked[round(share * len(ranked)) :].sum() for share in KEPT_SHARES) / len(KEPT_SHARES)
    return float(lost and lost / weights.sum())


def _score_all(params: Any, examples: Examples) -> Float[np.ndarray, "rows views heads"]:
    """In batches of one size, so that one program compiles."""
    rows, size = len(examples.age), PerHeadRecipe.BATCH
    batches = np.resize(np.arange(rows), (-(-rows // size), size))
    return np.concatenate([_scores(params, Examples(*(part[at] for part in examples))) for at in batches])[:rows]


def advise(trained: Any, default: Any | None, held_out: Sequence[Examples], out: Path, sessions_needed: int) -> str:
    """Which head to use, and why. `default` is needed only if enough sessions are held out to tell."""
    count, keep = len(held_out), "Keep the default head: leave out --head."
    figures, gains = "", []
    if default is not None and count:
        ours, theirs = np.transpose([[lost_attention(head, one) for head in (trained, default)] for one in held_out])
        gains = (theirs - ours).tolist()
        figures = (
            f"Attention lost on held-out sessions: {ours.mean():.2%} by this head, {theirs.mean():.2%} by the default. "
        )
    if count < FEWEST_HELD_OUT:
        return (
            f"{figures}Too few sessions were held out ({count}) to tell whether this head beats the default: "
            f"that takes {sessions_needed} or more to train on. {keep}"
        )
    low, high = estimate(gains)[1] or (0, 0)
    if low > 0:
        return f"{figures}This head is better, on {count} sessions. Use it with --policy intentkv --head {out}"
    verdict = "This head is worse" if high < 0 else "The two cannot be told apart"
    return f"{figures}{verdict}, on {count} sessions. {keep}"
