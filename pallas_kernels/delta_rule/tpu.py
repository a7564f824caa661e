"""One-token segments for Mosaic TPU.

The grid visits only those segments, a block of heads at a time. Each step starts to fetch one block, and updates the
block before it while an earlier one is still on its way back to the pool.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule.reference import Tokens
from pallas_kernels.delta_rule.state import StateSegments, join, split
from pallas_kernels.mosaic_tpu import IN_HBM, repeat, wait_until_filled
from pallas_kernels.pages import Pool

BLOCK_HEADS = 8
INTERPRETED_BLOCK_HEADS = 2


def decode(
    tokens: Tokens, pool: Pool, segments: StateSegments, backend: Backend
) -> tuple[Float[Array, "segments heads value_dim"], Pool]:
    tokens = tokens.take(segments.start).prepared()
    heads, value_dim, key_dim = tokens.state_shape
    _, _, page_size, dim = pool.shape
    most = INTERPRETED_BLOCK_HEADS if backend.interpret else BLOCK_HEADS
    block_heads = max(n for n in range(1, most + 1) if heads % n == 0)
    head_pages = segments.pages.shape[1] // heads
    block_pages = block_heads * head_pages
    # A row of a page holds this many rows of the state, side by side.
    abreast = dim // key_dim
    rows = value_dim // abreast
    live = jnp.repeat(segments.length == 1, heads // block_heads)
    (order,) = jnp.nonzero(live, size=len(live) + 1)

    def body(_order_ref: Any, fetched_ref: Any, updated_ref: Any, decay_ref: Any, beta_ref: Any, *refs: Any) -> None:
        q_ref, k_ref, v_ref, _, out_ref, pool_ref, incoming, outgoing, arrived, left = refs
        step, last = pl.program_id(0), pl.num_programs(0) - 1
        filling = lax.rem(step, 2)
        ready = 1 - filling

        def fetch(i: Array) -> None:
            pltpu.async_copy(pool_ref.at[fetched_ref[0, i]], incoming.at[filling, i], arrived.at[filling])

        def store(i: Array) -> None:
            pltpu.async_copy(outgoing.at[ready, i], pool_ref.at[updated_ref[0, i]], left.at[ready])

        def wait_for_stores(slot: Array) -> None:
            wait_until_filled(outgoing.at[slot], left.at[slot])

        def update(head: Array) -> None:
            q, k, v = (ref[pl.ds(head, 1), :] for ref in (q_ref, k_ref, v_ref))
            row, lane = (lax.broadcasted_iota(jnp.int32, (rows, value_dim), axis) for axis in (0, 1))
            pages, out = pl.ds(head * head_pages, head_pages), jnp.zeros((1, value_dim), jnp.float32)
            for i in range(abreast):
                lanes = pl.ds(i * key_dim, key_dim)
                halves = (incoming[ready, pages, half, :, lanes].reshape(rows, key_dim) for half in (0, 1))
                state = join(*halves) * decay_ref[0, head]
                # Sums under this mask turn a vector along the lanes into one along these rows, and back.
                own = lane == row * abreast + i
                target = jnp.where(own, v, 0).sum(axis=1, keepdims=True)
                state += beta_ref[0, head] * (target - (state * k).sum(axis=1, keepdims=True)) * k
                out += jnp.where(own, (state * q).sum(axis=1, keepdims=True), 0).sum(axis=0, keepdims=True)
                for half, values in enumerate(split(state, pool.dtype)):
                    outgoing[ready, pages, half, :, lanes] = values.reshape(head_pages, page_size, key_dim)
            out_ref[pl.ds(head, 1), :] = out

        pl.when(step < last)(lambda: repeat(0, block_pages, fetch, unroll=not backend.interpret))

        @pl.when(step > 0)
        def _update() -> None:
            wait_until_filled(incoming.at[ready], arrived.at[ready])
            repeat(0, block_heads, update)
            repeat(0, block_pages, store, unroll=not backend.interpret)
            pl.when(step > 1)(lambda: wait_for_stores(filling))
            pl.when(step == last)(lambda: wait_for_stores(ready))

    def fetched(step: Array, order_ref: Any) -> tuple[Array, int, int]:
        return order_ref[step], 0, 0

    def updated(step: Array, order_ref: Any) -> tuple[Array, int, int]:
        return fetched(jnp.maximum(step - 1, 0), order_ref)

    pages = segments.pages.reshape(len(live), 1, block_pages)
    scalars = [pages, *(x.reshape(len(live), 1, block_heads) for x in (jnp.exp(tokens.log_decay), tokens.beta))]
    q, k, v = (x.reshape(len(live), block_heads, -1) for x in (tokens.q, tokens.k, tokens.v))
    operands = order, pages, *scalars, q, k, v, pool
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(live.sum() + 1,),
        in_specs=[
            pl.BlockSpec((None, *pages.shape[1:]), fetched, memory_space=pltpu.SMEM),
            *(pl.BlockSpec((None, *x.shape[1:]), updated, memory_space=pltpu.SMEM) for x in scalars),
            *(pl.BlockSpec((None, *x.shape[1:]), updated) for x in (q, k, v)),
            IN_HBM,
        ],
        out_specs=[pl.BlockSpec((None, *v.shape[1:]), updated), IN_HBM],
        scratch_shapes=[
            *[pltpu.VMEM((2, block_pages, *pool.shape[1:]), pool.dtype)] * 2,
            *[pltpu.SemaphoreType.DMA((2,))] * 2,
        ],
    )
    out, pool = pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, pool)],
        grid_spec=grid,
        input_output_aliases={len(operands) - 1: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=pltpu.InterpretParams() if backend.interpret else False,
    )(*operands)
    return out.reshape(tokens.v.shape), pool
