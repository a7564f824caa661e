"""The model's pass over one flat batch of tokens, on the paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from intentkv_jax.device.paged_cache import NOWHERE, PagedCache
from intentkv_jax.model import Decoder, Layer
from intentkv_jax.model.decoder import Hidden, Queries
from intentkv_jax.model.rope import Rotation
from intentkv_jax.scheduling.limits import MAX_INPUT_CHUNKS, Limits
from pallas_kernels import Backend, Segments, Work, paged_attention, plan_attention

SAMPLED = -1
"""In place of a token id: the seat's last sampled token, which the host has not seen yet."""


class Batch(NamedTuple):
    """A step's chunks, packed in order. Padding chunks have length 0."""

    tokens: Int[Array, " tokens"]
    chunks: Int[Array, "4 chunks"]
    """Each chunk's seat, first position, length, and first position whose query goes into QueryMemory."""
    evicted: Int[Array, "chunks heads"]
    """How many pages each head has lost."""


class Outputs(NamedTuple):
    last_hidden: Float[Array, "seats hidden"]
    """By chunk: the state of its last token."""
    query_sums: tuple[Float[Array, "heads group dim"], ...]
    """For the chunks that have input tokens, in order."""


class Plan(NamedTuple):
    """What the layers need of a batch. It is worked out for all of them at once."""

    rotation: Rotation
    page: Int[Array, "layers tokens kv_heads"]
    """Where each token's row is written."""
    row: Int[Array, "tokens kv_heads"]
    works: tuple[Work, ...]
    in_input: Bool[Array, "input_chunks tokens"]
    last: Int[Array, " seats"]


def prepare(
    decoder: Decoder,
    cache: PagedCache,
    last_tokens: Int[Array, " seats"],
    batch: Batch,
    *,
    limits: Limits,
    backend: Backend,
) -> tuple[Hidden, Plan]:
    config, page_size, count = decoder.config, limits.page_size, len(batch.tokens)
    seat, first_position, length, input_start = batch.chunks
    end = jnp.cumsum(length)
    start = end - length
    index = jnp.arange(count)
    real = index < end[-1]
    chunk = jnp.minimum((index[:, None] >= end[None]).sum(axis=1), len(end) - 1)
    positions = jnp.where(real, first_position[chunk] + index - start[chunk], 0)
    x, rotation = decoder.embed(jnp.where(batch.tokens == SAMPLED, last_tokens[seat[chunk]], batch.tokens), positions)

    def by_layer(heads: Array) -> Array:
        return heads.reshape(len(heads), config.num_layers, -1).swapaxes(0, 1)

    def plan_layer(table_offset: Array, rows_before: Array) -> tuple[Work, ...]:
        return plan_attention(
            Segments(start, length, table_offset, rows_before), count, config.group, cache.pool, backend
        )

    offset = (seat[:, None] * limits.heads + jnp.arange(limits.heads)[None]) * limits.table_width
    entry = (offset - batch.evicted)[chunk] + (positions // page_size)[:, None]
    input_rank = jnp.cumsum(input_start < first_position + length) - 1
    in_input = real & (positions >= input_start[chunk])
    return x, Plan(
        rotation=rotation,
        page=by_layer(jnp.where(real[:, None], cache.table[entry], NOWHERE)),
        row=jnp.broadcast_to((positions % page_size)[:, None], (count, config.num_kv_heads)),
        works=jax.vmap(plan_layer)(by_layer(offset), by_layer(first_position[:, None] - batch.evicted * page_size)),
        in_input=in_input[None] & (input_rank[chunk][None] == jnp.arange(MAX_INPUT_CHUNKS)[:, None]),
        last=jnp.pad(jnp.maximum(end - 1, 0), (0, limits.max_sequences - len(end))),
    )


def run_layer(
    layer: Layer, cache: PagedCache, x: Hidden, plan: Plan, index: Int[Array, ""], *, backend: Backend
) -> tuple[PagedCache, Hidden, Queries]:
    q, k, v = layer.before_attention(x, plan.rotation)
    pool = cache.pool.at[plan.page[index], :, plan.row].set(jnp.stack([k, v], axis=2), mode="drop")
    works = jax.tree.map(lambda field: field[index], plan.works)
    x = layer.after_attention(x, paged_attention(q, pool, cache.table, works, backend))
    return cache._replace(pool=pool), x, q


def conclude(decoder: Decoder, x: Hidden, plan: Plan, queries: list[Queries], *, sum_queries: bool) -> Outputs:
    config, sums = decoder.config, ()
    if sum_queries:
        # A NaN in one sequence must not reach another's sum as 0 * NaN.
        flat = jnp.concatenate([q.reshape(len(q), -1) for q in queries], axis=1)
        flat = jnp.where(jnp.isfinite(flat), flat, 0)
        total = jnp.matmul(plan.in_input.astype(x.dtype), flat, precision="highest", preferred_element_type=jnp.float32)
        sums = tuple(total.reshape(MAX_INPUT_CHUNKS, -1, config.group, config.head_dim))
    return Outputs(decoder.finish(x[plan.last]), sums)


class Forward(NamedTuple):
    """The pass, as its stages. They are either traced into one program, or each a program already."""

    prepare: Callable[..., Any]
    run_layer: Callable[..., Any]
    conclude: Callable[..., Any]

    @classmethod
    def create(cls, limits: Limits, backend: Backend, sum_queries: bool) -> "Forward":
        return cls(
            partial(prepare, limits=limits, backend=backend),
            jax.jit(partial(run_layer, backend=backend)),
            partial(conclude, sum_queries=sum_queries),
        )

    def __call__(
        self, decoder: Decoder, cache: PagedCache, last_tokens: Int[Array, " seats"], batch: Batch
    ) -> tuple[PagedCache, Outputs]:
        ends = decoder.replace(layers=())
        x, plan = self.prepare(ends, cache, last_tokens, batch)
        queries = []
        for index, layer in enumerate(decoder.layers):
            cache, x, q = self.run_layer(layer, cache, x, plan, np.int32(index))
            queries.append(q)
        return cache, self.conclude(ends, x, plan, queries)
