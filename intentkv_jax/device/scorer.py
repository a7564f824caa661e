"""Runs a policy's score over the candidates of a prune point."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float

from intentkv_jax.cache.slot_map import ranks
from intentkv_jax.device.paged_cache import PagedCache
from intentkv_jax.device.programs import Programs
from intentkv_jax.model import ModelConfig
from intentkv_jax.policies import Candidates, Policy
from intentkv_jax.scheduling.limits import Limits, fit
from intentkv_jax.scheduling.sessions import Prune
from pallas_kernels import SCORE_BLOCK, SENTINEL, Backend


class Scorer:
    def __init__(
        self,
        policy: Policy,
        cache: PagedCache,
        config: ModelConfig,
        limits: Limits,
        backend: Backend,
        programs: Programs,
    ) -> None:
        self._limits, self._programs = limits, programs
        self._per_block = SCORE_BLOCK // limits.page_size
        self._no_memory = np.zeros((limits.heads, config.group, config.head_dim), np.float32)

        most = min(limits.heads * limits.max_columns, limits.pool_pages) // self._per_block + limits.heads
        sizes = [most]
        while sizes[0] > 16 * limits.heads:
            sizes.insert(0, -(-sizes[0] // 4))
        self._sizes = tuple(sizes)

        def score(cache: PagedCache, pages: Array, logical: Array, head: Array, memory: Array) -> Array:
            return policy.score(Candidates(cache.pool, pages, logical, head, memory, limits.max_columns, backend))

        for size in self._sizes if policy.evicts else ():
            pages, head = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size, self._per_block), (size,)))
            programs.define(("score", size), score, cache, pages, pages, head, self._no_memory)

    def start(self, cache: PagedCache, prune: Prune) -> Callable[[], Float[np.ndarray, " n"]]:
        """Begin scoring. The result waits for the device, and gives one score a candidate."""
        limits, slots, per_block = self._limits, prune.slots, self._per_block
        candidate = slots.logical >= prune.start
        counts = slots.counts - prune.start
        blocks = -(-counts // per_block)
        size = fit(self._sizes, blocks.sum())
        place = ranks(counts, (np.cumsum(blocks) - blocks) * per_block)
        pages, logical = (np.full((size, per_block), pad, np.int32) for pad in (SENTINEL, limits.max_columns))
        pages.reshape(-1)[place], logical.reshape(-1)[place] = (
            slots.physical[candidate],
            slots.logical[candidate],
        )
        # Padding is spread over the heads, so that sums by head do not pile up on one address.
        head = np.arange(size, dtype=np.int32) % limits.heads
        head[: blocks.sum()] = np.repeat(np.arange(limits.heads), blocks)
        memory = self._no_memory if prune.memory is None else prune.memory
        scores = self._programs["score", size](cache, pages, logical, head, memory)
        scores.copy_to_host_async()
        return lambda: np.asarray(scores).reshape(-1)[place]
