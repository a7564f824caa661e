"""Equation 1: which pages are candidates at a prune point, and which of them go."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from intentkv_jax.api.settings import Budget
from intentkv_jax.chat.turns import Layout, Turn

SINK_ROWS = 4
"""The first rows draw attention whatever they hold (Xiao et al., 2024)."""
AUTO_BUDGET = (256, 16384)
"""The least and the most rows of history that an automatic budget keeps."""


@dataclass(frozen=True)
class History:
    """Logical pages from `start` to `end` are candidates, and from `least` to `most` of them a head stay, on average.

    The pages before touch the sink or the system span, and those after touch the current input.
    """

    start: int = 0
    end: int = 0
    least: int = 0
    most: int = 0

    @classmethod
    def at(cls, turn: Turn, layout: Layout, budget: Budget, page_size: int) -> "History":
        start = -(-max(layout.system_end, SINK_ROWS) // page_size)
        least, most = AUTO_BUDGET if budget == "auto" else (budget, budget)
        return cls(start, turn.start // page_size, least // page_size, most // page_size)

    def evicted(self, shards: int = 1) -> int:
        """The mean pages a head that are sure to be gone after this prune point, counting earlier ones.

        With `shards`, that holds on each of them, even on one whose heads take the whole budget.
        """
        return max(self.end - self.start - self.most * shards, 0)

    def to_drop(self, scores: Float[np.ndarray, " n"], heads: int) -> int:
        """How many of the live candidates go."""
        keep = np.clip(np.count_nonzero(scores > 0), self.least * heads, self.most * heads)
        return max(len(scores) - int(keep), 0)


def select(scores: Float[np.ndarray, " n"], logical: Int[np.ndarray, " n"], drop: int) -> Bool[np.ndarray, " n"]:
    """Flag the `drop` lowest scores. Among equals the oldest page goes first."""
    threshold = np.partition(scores, drop - 1)[drop - 1]
    dropped = scores < threshold
    tied = np.flatnonzero(scores == threshold)
    dropped[tied[np.argsort(logical[tied], kind="stable")[: drop - np.count_nonzero(dropped)]]] = True
    return dropped
