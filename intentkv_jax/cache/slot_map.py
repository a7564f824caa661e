"""The slot map of section 3.4: (head, logical page) to physical page."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from pallas_kernels import SENTINEL

type Pages = Int[np.ndarray, " n"]


def ranks(counts: Int[np.ndarray, " heads"], starts: Int[np.ndarray, " heads"]) -> Int[np.ndarray, " n"]:
    """`starts[h]`, `starts[h] + 1`, ... with `counts[h]` numbers for each head h in turn."""
    shift = (starts - (np.cumsum(counts) - counts)).astype(np.int32)
    return np.repeat(shift, counts) + np.arange(counts.sum(), dtype=np.int32)


@dataclass(frozen=True, eq=False)
class SlotMap:
    """An immutable map that stores live entries only: every other entry is the sentinel.

    Heads are numbered through all layers. Logical pages before `tail_start` may be evicted, head by head, and
    are stored as flat arrays in order of head, then position. From there on every head holds every page, so
    that part is a run of *columns*, each with one physical page a head. Reference counts are the caller's job.
    """

    counts: Int[np.ndarray, " heads"]
    logical: Int[np.ndarray, " n"]
    physical: Pages
    tail_start: int = 0
    tail: tuple[Int[np.ndarray, " heads"], ...] = ()

    @classmethod
    def empty(cls, heads: int) -> Self:
        return cls(np.zeros(heads, np.int32), np.zeros(0, np.int32), np.zeros(0, np.int32))

    @cached_property
    def columns(self) -> int:
        """The logical length, in pages."""
        return self.tail_start + len(self.tail)

    @property
    def size(self) -> int:
        return len(self.physical) + len(self.tail) * len(self.counts)

    @cached_property
    def evicted(self) -> int:
        return self.tail_start * len(self.counts) - len(self.physical)

    def heads(self) -> Int[np.ndarray, " n"]:
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    def pages(self) -> Pages:
        return np.concatenate([self.physical, *self.tail])

    def dense(self) -> Int[np.ndarray, "heads columns"]:
        """The whole map, with the sentinel written out."""
        older = np.full((len(self.counts), self.tail_start), SENTINEL, np.int32)
        older[self.heads(), self.logical] = self.physical
        return np.column_stack([older, *self.tail])

    def holders(self) -> Int[np.ndarray, " columns"]:
        """How many heads hold each logical page."""
        older = np.bincount(self.logical, minlength=self.tail_start)
        return np.pad(older, (0, len(self.tail)), constant_values=len(self.counts))

    def extend(self, columns: tuple[Pages, ...]) -> Self:
        return type(self)(self.counts, self.logical, self.physical, self.tail_start, self.tail + columns)

    def cut(self, columns: int) -> Self:
        """The first `columns` logical pages. The cut must lie in the tail."""
        return replace(self, tail=self.tail[: columns - self.tail_start])

    def fold(self, columns: int) -> Self:
        """The same map, with the first `columns` logical pages open to eviction."""
        moved = columns - self.tail_start
        if moved <= 0:
            return self
        counts = self.counts + moved
        is_new = np.zeros(counts.sum(), bool)
        is_new[np.cumsum(counts)[:, None] - np.arange(1, moved + 1)] = True

        def interleave(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            merged = np.empty(len(is_new), np.int32)
            merged[~is_new], merged[is_new] = old, new
            return merged

        logical = interleave(self.logical, np.tile(np.arange(self.tail_start, columns), len(counts)))
        physical = interleave(self.physical, np.stack(self.tail[:moved], axis=1).reshape(-1))
        return type(self)(counts, logical, physical, columns, self.tail[moved:])

    def evict(self, dropped: Bool[np.ndarray, " n"]) -> Self:
        """Equation 7: redirect the flagged entries to the sentinel. No other entry changes."""
        kept = np.flatnonzero(~dropped)
        counts = np.diff(np.searchsorted(kept, np.cumsum(self.counts)), prepend=0).astype(np.int32)
        return replace(self, counts=counts, logical=self.logical[kept], physical=self.physical[kept])
