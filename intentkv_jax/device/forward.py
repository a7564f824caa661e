"""The model's pass over one flat batch of tokens, on the paged cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from intentkv_jax.device.paged_cache import NOWHERE, PagedCache
from intentkv_jax.model import Decoder
from intentkv_jax.scheduling.limits import MAX_INPUT_CHUNKS, Limits
from pallas_kernels import Backend, Pool, Segments, paged_attention, plan_attention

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


def forward(
    decoder: Decoder,
    cache: PagedCache,
    last_tokens: Int[Array, " seats"],
    batch: Batch,
    limits: Limits,
    backend: Backend,
    sum_queries: bool,
) -> tuple[PagedCache, Outputs]:
    config, page_size, count = decoder.config, limits.page_size, len(batch.tokens)
    group = config.num_heads // config.num_kv_heads
    seat, first_position, length, input_start = batch.chunks
    end = jnp.cumsum(length)
    start = end - length
    index = jnp.arange(count)
    real = index < end[-1]
    chunk = jnp.minimum((index[:, None] >= end[None]).sum(axis=1), len(end) - 1)
    positions = jnp.where(real, first_position[chunk] + index - start[chunk], 0)
    tokens = jnp.where(batch.tokens == SAMPLED, last_tokens[seat[chunk]], batch.tokens)

    def by_layer(heads: Array) -> Array:
        return heads.reshape(len(heads), config.num_layers, -1).swapaxes(0, 1)

    offset = (seat[:, None] * limits.heads + jnp.arange(limits.heads)[None]) * limits.table_width
    entry = (offset - batch.evicted)[chunk] + (positions // page_size)[:, None]
    written = by_layer(jnp.where(real[:, None], cache.table[entry], NOWHERE))
    row = jnp.broadcast_to((positions % page_size)[:, None], written.shape[1:])
    works = jax.vmap(
        lambda *heads: plan_attention(Segments(start, length, *heads), count, group, cache.pool, backend)
    )(by_layer(offset), by_layer(first_position[:, None] - batch.evicted * page_size))

    has_input = input_start < first_position + length
    input_rank = jnp.where(real & (positions >= input_start[chunk]), (jnp.cumsum(has_input) - 1)[chunk], -1)
    in_input = input_rank[None] == jnp.arange(MAX_INPUT_CHUNKS)[:, None]

    type Carry = tuple[Pool, list[Array]]

    def attend(carry: Carry, layer: int, q: Array, k: Array, v: Array) -> tuple[Array, Carry]:
        pool, queries = carry
        pool = pool.at[written[layer], :, row].set(jnp.stack([k, v], axis=2), mode="drop")
        layer_works = jax.tree.map(lambda field: field[layer], works)
        return paged_attention(q, pool, cache.table, layer_works, backend), (pool, [*queries, q])

    hidden, (pool, queries) = decoder(tokens, positions, attend, (cache.pool, []))
    sums: tuple[Array, ...] = ()
    if sum_queries:
        # One product for all layers. A NaN in one sequence must not reach another's sum as 0 * NaN.
        flat = jnp.nan_to_num(jnp.stack(queries).reshape(config.num_layers, count, -1), posinf=0, neginf=0)
        total = jnp.einsum(
            "ct,ltq->clq",
            in_input.astype(flat.dtype),
            flat,
            precision="highest",
            preferred_element_type=jnp.float32,
        )
        sums = tuple(total.reshape(MAX_INPUT_CHUNKS, limits.heads, group, config.head_dim))
    last = jnp.pad(jnp.maximum(end - 1, 0), (0, limits.max_sequences - len(end)))
    return cache._replace(pool=pool), Outputs(hidden[last], sums)
