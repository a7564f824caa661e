"""Runs a recorded session through the engine's own forward pass with a full cache, and watches it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from intentkv_jax.cache.limits import MAX_OBSERVED_CHUNKS, Limits
from intentkv_jax.cache.prefix import common_length
from intentkv_jax.chat.turns import Layout, Tokens
from intentkv_jax.device.forward import Batch, Entry, Forward, Plan, prepare, run_layer, sum_queries
from intentkv_jax.device.paged_cache import PagedCache, table_entries
from intentkv_jax.device.programs import compiler_options
from intentkv_jax.model import Decoder, TensorSplit
from intentkv_jax.model.split import COLUMNS, PARTS, WHOLE
from intentkv_jax.policies.networks.intentkv import normalise
from intentkv_jax.policies.selection import SINK_ROWS
from intentkv_jax.policies.statistics import QueryMemory
from pallas_kernels import SCORE_BLOCK, SENTINEL, Backend, Segments, attention_received, rule_scores

STEP = 256


@dataclass(frozen=True)
class Observation:
    """Lists have an entry for each turn. `rows` are the positions that were asked for."""

    inputs: Float[np.ndarray, "rows layers hidden"]
    """Each layer's input, normalised."""
    memories: list[Float[np.ndarray, "heads group dim"]]
    attention: Float[np.ndarray, "turns heads rows"]
    """The squared attention weights that the turn's reply gives the row, summed over its tokens and query heads."""


class Observer:
    """Its memory follows `max_length`, and no attention matrix is ever whole."""

    def __init__(self, decoder: Decoder, max_length: int, backend: Backend, page_size: int = 16) -> None:
        split, length = decoder.split, max_length + -max_length % SCORE_BLOCK
        self._decoder, self._backend, self._previous = decoder, backend, np.zeros(0, np.int32)
        self._limits = limits = Limits(
            placement=split.placement,
            page_size=page_size,
            page_bytes=0,
            pool_pages=split.placement.size * length // page_size,
            max_model_len=length,
            max_sequences=1,
            step_sizes=(STEP,),
            mixed_step=STEP,
        )
        cache = PagedCache.create(limits, split, decoder.dtype, annotated=False)
        table = np.minimum(np.arange(table_entries(limits), dtype=np.int32) + 1, limits.pool_pages // limits.devices)
        self._cache = cache._replace(table=jax.device_put(np.tile(table, limits.devices), split.sharding(PARTS)))

        def observe(q: Array, sums: Array, cache: PagedCache, observed: Segments) -> tuple[Array, Array]:
            return q, attention_received(q, sums, cache.pool, cache.table, observed, length, power=2)

        def conclude(_: Decoder, cache: PagedCache, asked: Any, plan: Plan, states: list, seen: list) -> Any:
            (queries, attention), (rows, lengths) = zip(*seen, strict=True), asked
            return cache, (
                normalise(jnp.stack(states[:-1], axis=1)).astype(jnp.float16),
                sum_queries(list(queries), jnp.cumsum(lengths) - lengths, lengths, split.config.group),
                jnp.concatenate([layer[:, :, rows] for layer in attention], axis=1),
            )

        options = compiler_options(backend)
        self._forward = Forward(
            partial(prepare, limits=replace(limits, max_sequences=MAX_OBSERVED_CHUNKS), backend=backend),
            partial(run_layer, backend=backend, observe=observe),
            conclude,
        ).staged(decoder, (WHOLE, COLUMNS, COLUMNS), compiler_options=options)
        rule = partial(_rule_scores, limits=limits, split=split, backend=backend)
        self._rule = split.jit_each(rule, (PARTS, WHOLE, WHOLE, WHOLE), PARTS, compiler_options=options)

    def observe(self, tokens: Tokens, layout: Layout, rows: Int[np.ndarray, " rows"]) -> Observation:
        """`rows` lie past the system span's pages. With none, the replies' attention is not measured."""
        limits, config, turns = self._limits, self._decoder.config, layout.turns
        fixed = limits.columns(layout.system_end)
        inputs = np.zeros((len(rows), config.num_layers, config.hidden_size), np.float16)
        sums = np.zeros((len(turns), limits.heads, config.group, config.head_dim), np.float32)
        attention = np.zeros((len(turns), limits.heads, len(rows)), np.float32)
        # Sessions often share their system span, whose rows are still in the pool.
        start = min(common_length(tokens, self._previous), layout.system_end)
        self._previous = tokens[:0]
        edges = [edge for turn in turns for edge in (turn.start, turn.end)]
        for chunks in _steps(start, len(tokens), edges):
            # Spans alternate: 0 precedes the first input, odd ones are inputs, and even ones replies.
            spans = np.searchsorted(edges, [first for first, _ in chunks], side="right")
            is_reply = (spans > 0) & (spans % 2 == 0) & (len(rows) > 0)
            entries = [
                Entry(0, first, end - first, first if observed else end, fixed)
                for (first, end), observed in zip(chunks, is_reply, strict=True)
            ]
            first, end = chunks[0][0], chunks[-1][1]
            batch = Batch.empty(STEP, MAX_OBSERVED_CHUNKS, limits.heads)
            batch.tokens[: end - first], batch.chunks[: len(chunks)] = tokens[first:end], entries
            asked = (_padded(rows - fixed * limits.page_size, 512), Entry(*batch.chunks.T).length)
            self._cache, results = self._forward(self._decoder, self._cache, asked, np.zeros(1, np.int32), batch)
            states, *parts = results
            chunk_sums, received = (self._decoder.split.by_head(np.asarray(part), axis=1) for part in parts)
            if len(here := np.flatnonzero((rows >= first) & (rows < end))):
                inputs[here] = np.asarray(_take_rows(states, _padded(rows[here] - first, 64)))[: len(here)]
            for span, total in zip(spans, chunk_sums, strict=False):
                if span % 2:
                    sums[span // 2] += total
            for span, squares in zip(spans[is_reply], received, strict=False):
                attention[span // 2 - 1] += squares[:, : len(rows)]
        self._previous = tokens

        memories, memory = [], None
        for turn, total in zip(turns, sums, strict=True):
            memory = QueryMemory().update(memory, total, turn) if turn.end > turn.start else memory
            memories.append(total if memory is None else memory)
        return Observation(inputs, memories, attention)

    def rule(self, memory: np.ndarray, layout: Layout, turn: int) -> Float[np.ndarray, "heads positions"]:
        """The rule's attention at a prune point of the last session observed. It is 0 outside history."""
        limits, length = self._limits, len(self._previous)
        first, end = limits.columns(max(layout.system_end, SINK_ROWS)), layout.turns[turn].start // limits.page_size
        columns = min(limits.columns(max(1 << length.bit_length(), 2048)), limits.max_columns)
        scores = self._rule(self._cache.pool, memory, np.arange(first, first + columns, dtype=np.int32), end)
        return self._decoder.split.by_head(np.asarray(scores)[:, :length])

    def mean_keys(self) -> Float[np.ndarray, "positions dim"]:
        """The last session's keys, as a mean over all heads."""
        return np.asarray(_mean_keys(self._cache.pool, *self._limits.placement.shape))[: len(self._previous)]


def _padded(indices: Int[np.ndarray, " n"], multiple: int) -> Int[np.ndarray, " padded"]:
    """So that few lengths compile."""
    return np.pad(indices, (0, -len(indices) % multiple))


@jax.jit
def _take_rows(states: Array, rows: Array) -> Array:
    return states[rows]


def _rule_scores(
    pool: Array, memory: Array, columns: Array, end: Array, *, limits: Limits, split: TensorSplit, backend: Backend
) -> Array:
    """A block must begin with a live page, so `columns` count up from the first candidate."""
    heads = limits.own_heads
    pages = 1 + jnp.arange(heads)[:, None] * limits.max_columns + columns[None]
    pages = jnp.where(columns[None] < end, pages, SENTINEL).reshape(-1, SCORE_BLOCK // limits.page_size)
    head = jnp.arange(len(pages)) // (len(pages) // heads)
    scores = rule_scores(split.own_heads(memory, 0), pool, pages, head, backend).reshape(heads, -1)
    return jnp.roll(scores, columns[0] * limits.page_size, axis=1)


@partial(jax.jit, static_argnums=(1, 2))
def _mean_keys(pool: Array, devices: int, own_heads: int) -> Array:
    keys = pool.reshape(devices, -1, *pool.shape[1:])[:, 1:, 0]
    return keys.reshape(devices * own_heads, -1, pool.shape[3]).mean(axis=0, dtype=jnp.float32)


def _steps(start: int, end: int, edges: list[int]) -> Iterator[list[tuple[int, int]]]:
    """Each step's chunks. No chunk crosses an edge."""
    while start < end:
        stop = min(start + STEP, end)
        cuts = [start, *sorted({edge for edge in edges if start < edge < stop}), stop]
        chunks = list(pairwise(cuts))[:MAX_OBSERVED_CHUNKS]
        yield chunks
        start = chunks[-1][1]
