"""One-token segments. While a program updates one tile, TMA fetches its next and stores its last."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule.gpu.tiles import ROWS, along, by_row, copies_per_tile, find, pieces, resident_programs
from pallas_kernels.delta_rule.reference import Tokens, inverse_norm
from pallas_kernels.delta_rule.state import StateSegments, join, split
from pallas_kernels.mosaic_gpu import launch, operand
from pallas_kernels.pages import Pool

PROGRAMS_PER_CORE = 2
"""As many as a core's registers hold."""


class Item(NamedTuple):
    segment: Array
    token: Array
    tile: Array
    head: Array
    places: list[tuple[Array, Array]]


def decode(
    tokens: Tokens, pool: Pool, segments: StateSegments, backend: Backend
) -> tuple[Float[Array, "segments heads value_dim"], Pool]:
    heads, value_dim, key_dim = tokens.state_shape
    count, tiles, group = len(segments.length), heads * value_dim // ROWS, heads // tokens.k.shape[1]
    programs = resident_programs(count * tiles, PROGRAMS_PER_CORE, backend.interpret)

    def delta_rule_decode(pool_ref: Any, pages_ref: Any, order_ref: Any, live_ref: Any, *refs: Any) -> None:
        q_ref, k_ref, v_ref, decay_ref, beta_ref, out_ref, incoming, outgoing, vectors, arrived = refs
        program, items = lax.axis_index("program"), live_ref[0] * tiles

        def look_up(index: Array) -> Item:
            rank, tile = jnp.minimum(lax.div(index, tiles), count - 1), lax.rem(index, tiles)
            segment, token = order_ref[0, rank], order_ref[1, rank]
            places = find(pool_ref, pages_ref, segment, tile)
            return Item(segment, token, tile, lax.div(tile, value_dim // ROWS), places)

        def fetch(item: Item) -> None:
            key = item.token, lax.div(item.head, group)
            sources = q_ref.at[key], k_ref.at[key], v_ref.at[item.token, item.tile]
            for stored, staged in (*pieces(pool_ref, item.places, *incoming), *zip(sources, vectors, strict=True)):
                plgpu.copy_gmem_to_smem(stored, staged, arrived)

        def update(turn: Array, item: Item) -> Item:
            following = program + (turn + 1) * programs
            upcoming = look_up(following)
            log_decay, beta = (ref[item.token, item.head].astype(jnp.float32) for ref in (decay_ref, beta_ref))
            plgpu.barrier_wait(arrived)
            state = join(*(half[...] for half in incoming)) * jnp.exp(log_decay)
            q, k, v = (vector[...].astype(jnp.float32) for vector in vectors)
            plgpu.commit_smem()
            pl.when(following < items)(lambda: fetch(upcoming))

            q, k = along(1, q, key_dim), along(1, k, key_dim)
            q_scale, k_scale = inverse_norm(q) * key_dim**-0.5, inverse_norm(k)
            state += along(0, beta * (v - (state * k).sum(axis=1) * k_scale) * k_scale, key_dim) * k
            out_ref[item.segment, item.tile] = (state * q).sum(axis=1) * q_scale
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            outgoing[0][...], outgoing[1][...] = split(state, pool.dtype)
            plgpu.commit_smem()
            for stored, staged in pieces(pool_ref, item.places, *outgoing):
                plgpu.copy_smem_to_gmem(staged, stored)
            return upcoming

        @pl.when(program < items)
        def _run() -> None:
            first = look_up(program)
            fetch(first)
            lax.fori_loop(0, lax.div(items - program + programs - 1, programs), update, first)
            plgpu.wait_smem_to_gmem(0)

    tokens = tokens._replace(v=tokens.v.reshape(-1, tiles, ROWS))
    pool_ref, halves = by_row(pool, key_dim), [operand((ROWS, key_dim), pool.dtype)] * 2
    vectors = [plgpu.SMEM(x.shape[-1:], x.dtype) for x in (tokens.q, tokens.k, tokens.v)]
    scratch = [halves, halves, vectors, plgpu.Barrier(num_arrivals=copies_per_tile(pool_ref) + len(vectors))]
    decoding = segments.length == 1
    order = jnp.argsort(~decoding)
    out = jax.ShapeDtypeStruct((count, tiles, ROWS), jnp.float32)
    kernel = launch(delta_rule_decode, programs, out, scratch, backend.interpret)
    out = kernel(pool_ref, segments.pages, jnp.stack([order, segments.start[order]]), decoding.sum()[None], *tokens)
    return out.reshape(count, heads, value_dim), jax.freeze(pool_ref).reshape(pool.shape)
