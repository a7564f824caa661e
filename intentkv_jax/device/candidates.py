"""Lays a slot map's history out for the scoring program."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from intentkv_jax.cache import Limits
from intentkv_jax.cache.limits import fit
from intentkv_jax.cache.slot_map import SlotMap, ranks
from pallas_kernels import SENTINEL


class Listing(NamedTuple):
    """Candidates in lines of equal width, shard by shard. A line holds pages of one head, then padding."""

    pages: Int[np.ndarray, "lines width"]
    logical: Int[np.ndarray, "lines width"]
    head: Int[np.ndarray, " lines"]
    places: Int[np.ndarray, " n"]
    """Of each entry of history, in the flattened lines."""
    counts: Int[np.ndarray, "heads runs"]
    first_line: Int[np.ndarray, "heads runs"]


def list_candidates(slots: SlotMap, cuts: range, width: int, sizes: tuple[int, ...], limits: Limits) -> Listing:
    """Each head's pages are cut into runs at the logical pages `cuts`, and each run begins a line of its own."""
    counts = slots.counts_between(np.array([0, *cuts, slots.tail_start])) if cuts else slots.counts[:, None]
    lines = -(-counts // width)
    by_shard = lines[limits.placement].reshape(limits.shards, -1)
    ends = np.cumsum(by_shard, axis=1)
    size = fit(sizes, limits.shards * ends.max())
    starts = ends - by_shard + np.arange(0, size, size // limits.shards)[:, None]
    first_line = np.empty_like(lines)
    first_line[limits.placement] = starts.reshape(*limits.placement.shape, -1)

    places = ranks(counts.reshape(-1), first_line.reshape(-1).astype(np.int32) * width)
    pages, logical = (np.full((size, width), pad, np.int32) for pad in (SENTINEL, limits.max_columns))
    pages.reshape(-1)[places], logical.reshape(-1)[places] = slots.physical, slots.logical
    # Padding is spread over the heads, so that sums by head do not pile up on one address.
    head, own = np.arange(size, dtype=np.int32) % limits.heads, lines.sum(axis=1)
    head[ranks(own, first_line[:, 0])] = np.repeat(np.arange(limits.heads), own)
    return Listing(pages, logical, head, places, counts, first_line)
