"""What a policy can learn from a session's queries: QueryMemory (equation 2), or the attention that rows receive.

A statistic is a sum over the tokens that it observes before a prune point, folded there into a lasting value.
Only prefill is observed, so a request resumes at the latest where that sum is known.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float

from intentkv_jax.chat.turns import Turn

type Value = Float[np.ndarray, "..."]


def _add(a: Value, b: Value) -> Value:
    """Sums by position end in zeros, as far as their session had pages. A fork's can be shorter than the one before."""
    if len(a) == len(b):
        return a + b
    shorter, longer = sorted((a, b), key=len)
    total = longer.copy()
    total[: len(shorter)] += shorter
    return total


@dataclass(frozen=True, eq=False)
class StatisticState:
    """A session's state of a statistic."""

    value: Value | None = None
    start: int = 0
    sums: tuple[tuple[int, Value], ...] = ()
    """(position, the sum from `start` to there) at the end of each prefill chunk."""

    @property
    def nbytes(self) -> int:
        return sum(total.nbytes for _, total in self.sums) + (0 if self.value is None else self.value.nbytes)

    def add(self, position: int, chunk_sum: Value) -> Self:
        """`chunk_sum` is not kept, since it may hold a device's buffer."""
        total = _add(self.sums[-1][1], chunk_sum) if self.sums else chunk_sum.copy()
        return replace(self, sums=(*self.sums, (position, total)))

    def cut(self, start: int, position: int) -> Self:
        """What still holds for a prompt that is the same up to `position`, and is observed from `start`."""
        sums = tuple(entry for entry in self.sums if entry[0] <= position) if start == self.start else ()
        return replace(self, start=start, sums=sums)


class Statistic(ABC):
    @abstractmethod
    def observed_from(self, turn: Turn) -> int:
        """The first token that counts toward this prune point. None before the previous one ever does."""

    @abstractmethod
    def update(self, value: Value | None, total: Value, turn: Turn) -> Value: ...


@dataclass(frozen=True)
class QueryMemory(Statistic):
    """One post-RoPE query for each query head, [heads, group, dim], that follows the session's inputs."""

    decay: float = 0.5
    """The paper's lambda. Infinity leaves only the current input."""

    def observed_from(self, turn: Turn) -> int:
        return turn.start

    def update(self, value: Value | None, total: Value, turn: Turn) -> Value:
        """M <- exp(-lambda) M + Enc(q), projected to unit norm. Enc(q) is the input's mean query."""
        memory = total / (turn.end - turn.start)
        if value is not None:
            memory += math.exp(-self.decay) * value
        return memory / np.maximum(np.linalg.norm(memory, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class AttentionReceived(Statistic):
    """The attention that each position has received, summed over all heads. It needs one kept set for all."""

    window: int | None = None
    """Count only this many last queries. None counts every query of the session."""

    def observed_from(self, turn: Turn) -> int:
        return turn.end - self.window if self.window else 0

    def update(self, value: Value | None, total: Value, turn: Turn) -> Value:
        return total if self.window or value is None else _add(value, total)
