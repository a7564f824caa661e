"""One-token segments for Mosaic GPU on Hopper: one warpgroup for 64 rows of a state, which go in and out by TMA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule.reference import Tokens
from pallas_kernels.delta_rule.state import StateSegments, join, split
from pallas_kernels.mosaic_gpu import launch, operand
from pallas_kernels.pages import Pool

ROWS = 64


def decode(
    tokens: Tokens, pool: Pool, segments: StateSegments, backend: Backend
) -> tuple[Float[Array, "segments heads value_dim"], Pool]:
    heads, value_dim, key_dim = tokens.state_shape
    count, tiles = len(segments.length), heads * value_dim // ROWS
    by_row = pool.reshape(len(pool), 2, -1, key_dim)
    page_rows = by_row.shape[2]
    copy_rows = min(page_rows, ROWS)

    def body(pool_ref: Any, length_ref: Any, pages_ref: Any, *refs: Any) -> None:
        q_ref, k_ref, v_ref, decay_ref, beta_ref, out_ref, upper, lower, q, k, v, arrived = refs
        program = lax.axis_index("program")
        segment, tile = lax.div(program, tiles), lax.rem(program, tiles)
        head = lax.div(tile, value_dim // ROWS)

        def along(axis: int, vector: Array) -> Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, key_dim), (axis,)), plgpu.Layout.WGMMA)

        @pl.when(length_ref[segment] == 1)
        def _run() -> None:
            copies = []
            for offset in range(0, ROWS, copy_rows):
                row = tile * ROWS + offset
                page = pages_ref[segment, lax.div(row, page_rows)]
                window = pl.ds(pl.multiple_of(lax.rem(row, page_rows), copy_rows), copy_rows)
                for half, buffer in enumerate((upper, lower)):
                    copies.append((pool_ref.at[page, half, window], buffer.at[pl.ds(offset, copy_rows)]))
            vectors = (q_ref.at[segment, head], q), (k_ref.at[segment, head], k), (v_ref.at[program], v)
            for stored, staged in (*copies, *vectors):
                plgpu.copy_gmem_to_smem(stored, staged, arrived)
            decay, beta = decay_ref[segment, head], beta_ref[segment, head]
            plgpu.barrier_wait(arrived)

            state, key = join(upper[...], lower[...]) * decay, along(1, k[...])
            state += along(0, beta * (v[...] - (state * key).sum(axis=1))) * key
            upper[...], lower[...] = split(state, pool.dtype)
            plgpu.commit_smem()
            for stored, staged in copies:
                plgpu.copy_smem_to_gmem(staged, stored)
            out_ref[program] = (state * along(1, q[...])).sum(axis=1)
            plgpu.wait_smem_to_gmem(0)

    scratch = [
        *[operand((ROWS, key_dim), pool.dtype)] * 2,
        *(plgpu.SMEM((size,), jnp.float32) for size in (key_dim, key_dim, ROWS)),
        plgpu.Barrier(num_arrivals=2 * ROWS // copy_rows + 3),
    ]
    q, k, v, log_decay, beta = tokens
    v, pool_ref = v.reshape(-1, ROWS), jax.new_ref(by_row)
    kernel = launch(body, count * tiles, jax.ShapeDtypeStruct(v.shape, v.dtype), scratch, backend.interpret)
    out = kernel(pool_ref, segments.length, segments.pages, q, k, v, jnp.exp(log_decay), beta)
    return out.reshape(tokens.v.shape), jax.freeze(pool_ref).reshape(pool.shape)
