"""Runs a policy's score over the candidates of a prune point."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from intentkv_jax.api.errors import RequestError, SettingsError
from intentkv_jax.cache import Allocation, Limits, Prune
from intentkv_jax.cache.limits import fit
from intentkv_jax.cache.slot_map import ranks
from intentkv_jax.chat.turns import Turn
from intentkv_jax.device.paged_cache import PagedCache
from intentkv_jax.device.programs import Programs
from intentkv_jax.model import TensorSplit
from intentkv_jax.model.mesh import PARTS, WHOLE
from intentkv_jax.policies.base import Candidates, Policy, PrunePoint
from intentkv_jax.policies.statistics import AttentionReceived, Value
from pallas_kernels import SCORE_BLOCK, SENTINEL, Backend


class Scorer:
    def __init__(
        self,
        policy: Policy,
        cache: PagedCache,
        split: TensorSplit,
        limits: Limits,
        backend: Backend,
        programs: Programs,
    ) -> None:
        self._policy, self._limits, self._programs = policy, limits, programs
        self._split, config = split, split.config
        self._per_block = SCORE_BLOCK // limits.page_size
        self._by_position = isinstance(policy.statistic, AttentionReceived)
        self._shape: tuple[int, ...] = (limits.heads, config.group, config.head_dim)
        if self._by_position or not policy.statistic:
            self._shape = (limits.max_columns * limits.page_size * self._by_position,)

        blocks_a_head = [min(limits.max_columns, limits.pool_columns) // self._per_block + 2]
        while blocks_a_head[0] > 16:
            blocks_a_head.insert(0, -(-blocks_a_head[0] // 4))
        self._sizes = tuple(blocks * limits.heads for blocks in blocks_a_head)

        def score(cache: PagedCache, params: Any, listing: tuple[Array, ...], statistic: Array, place: Array) -> Array:
            pages, logical, head = listing
            scores = policy.score(
                Candidates(
                    pool=cache.pool,
                    pool_residuals=cache.residuals,
                    pages=pages,
                    logical=logical,
                    head=head,
                    statistic=statistic,
                    params=params,
                    place=PrunePoint(*place),
                    heads=limits.heads,
                    max_columns=limits.max_columns,
                    backend=backend,
                    split=split,
                )
            )
            if getattr(scores, "shape", None) != pages.shape or jnp.iscomplexobj(scores):
                found = jax.typeof(scores).str_short() if isinstance(scores, jax.Array) else type(scores).__name__
                raise SettingsError(
                    f"The policy {policy.name} must give real scores of shape {pages.shape}, not {found}."
                )
            return jnp.asarray(scores, jnp.float32)

        statistic, place = np.zeros(self._shape, np.float32), np.zeros(len(PrunePoint._fields), np.int32)
        program = split.jit(score, (PARTS, WHOLE, PARTS, WHOLE, WHOLE), PARTS)
        for size in self._sizes if policy.evicts else ():
            pages, head = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size, self._per_block), (size,)))
            programs.define(("score", size), program, cache, policy.params, (pages, pages, head), statistic, place)
        if policy.evicts:
            programs.trace(("score", self._sizes[0]))  # A policy that cannot score is refused now, and not mid-session.

    def read_sum(self, allocation: Allocation, total: Array) -> Value:
        """A chunk's sum on the host. Attention comes by live row, and is kept by position."""
        if not self._by_position:
            return self._split.by_head(np.asarray(total))
        live = np.flatnonzero(allocation.slots.holders())[allocation.sequence.fixed_columns :]
        by_page = np.zeros((allocation.slots.columns, self._limits.page_size), np.float32)
        by_page[live] = np.asarray(total).reshape(self._limits.shards, -1, by_page.shape[1])[:, : len(live)].sum(axis=0)
        return by_page.reshape(-1)

    def start(self, cache: PagedCache, params: Any, prune: Prune) -> Callable[[], Float[np.ndarray, " n"]]:
        """Begin scoring. The result waits for the device, and gives one score a candidate."""
        limits, per_block, history = self._limits, self._per_block, prune.boundary.history
        slots = prune.slots.fold(history.start, prune.slots.columns) if self._policy.reads_input else prune.slots
        blocks = (-(-slots.counts // per_block))[limits.placement]
        ends = np.cumsum(blocks, axis=1)
        size = fit(self._sizes, limits.shards * ends.max())
        first_block = ends - blocks + np.arange(0, size, size // limits.shards)[:, None]
        at = ranks(slots.counts, self._split.by_head(first_block.reshape(-1)) * per_block)
        pages, logical = (np.full((size, per_block), pad, np.int32) for pad in (SENTINEL, limits.max_columns))
        pages.reshape(-1)[at], logical.reshape(-1)[at] = slots.physical, slots.logical
        # Padding is spread over the heads, so that sums by head do not pile up on one address.
        head = np.arange(size, dtype=np.int32) % limits.heads
        head[ranks(blocks.reshape(-1), first_block.reshape(-1))] = np.repeat(limits.placement, blocks.reshape(-1))

        statistic = np.zeros(self._shape, np.float32)
        if prune.value is not None:
            statistic[: len(prune.value)] = prune.value
        turn = prune.boundary.turn or Turn(0, 0)
        place = np.array([turn.start, turn.end, *turn.task, history.least], np.int32)
        scores = self._programs["score", size](cache, params, (pages, logical, head), statistic, place)
        scores.copy_to_host_async()
        if self._policy.reads_input:
            at = at[slots.logical < history.end]

        def read() -> Float[np.ndarray, " n"]:
            if np.isnan(values := np.asarray(scores).reshape(-1).take(at)).any():
                cause = "If the model's states are not finite, try a wider dtype."
                raise RequestError(f"The policy {self._policy.name} scored a page as NaN. {cause}", code="not_finite")
            return values

        return read
