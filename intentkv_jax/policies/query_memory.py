"""QueryMemory: equation 2 of the paper."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float

DECAY = 0.5
"""The paper's lambda."""

type Queries = Float[np.ndarray, "heads group dim"]


@dataclass(frozen=True, eq=False)
class QueryMemory:
    """A session's memory, and the running sum of post-RoPE queries over its current input."""

    value: Queries | None = None
    sums: tuple[tuple[int, Queries], ...] = ()
    """(position, sum up to there) at the end of each prefill chunk: the only places inside an input from
    which a later request can resume and arrive at the same memory."""

    @property
    def nbytes(self) -> int:
        return sum(total.nbytes for _, total in self.sums) + (0 if self.value is None else self.value.nbytes)

    def add(self, position: int, chunk_sum: Queries) -> Self:
        total = self.sums[-1][1] + chunk_sum if self.sums else chunk_sum
        return replace(self, sums=(*self.sums, (position, total)))

    def cut(self, position: int) -> Self:
        return replace(self, sums=tuple(entry for entry in self.sums if entry[0] <= position))

    def update(self, input_length: int) -> Self:
        """M <- exp(-lambda) M + Enc(q), projected to unit norm. Enc(q) is the input's mean query."""
        if not self.sums:
            return self
        value = self.sums[-1][1] / input_length
        if self.value is not None:
            value += math.exp(-DECAY) * self.value
        return type(self)(value / np.maximum(np.linalg.norm(value, axis=-1, keepdims=True), 1e-12))
