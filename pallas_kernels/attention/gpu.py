"""Work items for Mosaic GPU on Hopper: one warpgroup an item, with pages arriving by TMA.

Keys and values each have one buffer, refilled as soon as its product is done. That leaves shared memory for more
items on a multiprocessor, which hides latency better than a second buffer does.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.softmax import Running, absorb, conclude, logit_scale
from pallas_kernels.attention.work import MASKED, Items, Tiling
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic_gpu import launch, operand
from pallas_kernels.pages import Pool


def tiling(tokens: int, interpret: bool) -> Tiling:
    # A few sequences have too few heads to fill the chip, so each head is cut finer.
    spread, max_splits = (4, 2) if interpret else (264, 32) if tokens <= 16 else (800, 8)
    # 64 rows are one wgmma, and TMA addresses shared-memory tiles of 8 rows.
    return Tiling(rows=64, align=8, block=64, spread=spread, max_splits=max_splits)


def attend(
    q: Float[Array, "kv_heads rows dim"],
    pool: Pool,
    table: Int[Array, " entries"],
    items: Items,
    group: int,
    tiling: Tiling,
    backend: Backend,
) -> tuple[Float[Array, "items tile_rows dim"], Float[Array, "items tile_rows"]]:
    _, _, page_size, dim = pool.shape
    rows, block, per_block = tiling.rows, tiling.block, tiling.block // page_size

    def attend_item(q_ref: Any, pool_ref: Any, table_ref: Any, items_ref: Any, *refs: Any) -> None:
        parts_ref, sums_ref, tile_slot, sums, keys_slot, values, tile_arrived, keys_arrived, values_arrived = refs
        tile, keys = tile_slot.at[0], keys_slot.at[0]
        index = lax.axis_index("program")
        item = Items(*(items_ref[field, index] for field in range(len(Items._fields))))

        def look_up(step: Array | int) -> list[Array]:
            first = item.first_page + step * per_block
            return [table_ref[jnp.minimum(first + i, item.last_page)] for i in range(per_block)]

        def fetch(step: Array | int, pages: list[Array], half: int) -> None:
            buffer, arrived = ((keys, keys_arrived), (values, values_arrived))[half]

            @pl.when(step < item.blocks)
            def _copy() -> None:
                for i, page in enumerate(pages):
                    plgpu.copy_gmem_to_smem(
                        pool_ref.at[page, half], buffer.at[pl.ds(i * page_size, page_size)], arrived
                    )

        def run_block(step: Array, state: Running, masked: bool) -> Running:
            # Read early, so that the table's latency hides behind this block's products.
            upcoming = look_up(step + 1)

            # Always 0, which the compiler cannot tell. With fixed addresses it keeps wgmma's descriptors in
            # registers through the loop, one for each 16 columns, and a head of 256 then spills.
            slot = (step > item.last_page).astype(jnp.int32)

            def multiply(accumulator: Any) -> Array:
                plgpu.wgmma(accumulator, tile_slot.at[slot], keys_slot.at[slot].transpose((1, 0)))
                return accumulator[...]

            plgpu.barrier_wait(keys_arrived)
            logits = pl.run_scoped(multiply, plgpu.ACC((rows, block), jnp.float32)) * logit_scale(dim)
            fetch(step + 1, upcoming, 0)
            if masked:
                row, key = (
                    plgpu.broadcasted_iota(jnp.int32, logits.shape, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
                )
                logits = jnp.where((key + step * block) * group <= row + item.reach, logits, -jnp.inf)
            state, weights = absorb(state, logits)
            weights = weights.astype(pool.dtype)
            plgpu.barrier_wait(values_arrived)
            weighted = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values))(
                plgpu.ACC.init(state.weighted)
            )
            fetch(step + 1, upcoming, 1)
            return state._replace(weighted=weighted)

        @pl.when(item.blocks > 0)
        def _run() -> None:
            window = pl.ds(pl.multiple_of(item.row, tiling.align), rows)
            plgpu.copy_gmem_to_smem(q_ref.at[item.head, window], tile, tile_arrived)
            pages = look_up(0)
            fetch(0, pages, 0)
            fetch(0, pages, 1)
            by_row = plgpu.Layout.WGMMA.reduce(1)
            state = Running(
                plgpu.layout_cast(jnp.zeros((rows, dim), jnp.float32), plgpu.Layout.WGMMA),
                plgpu.layout_cast(jnp.full((rows,), MASKED, jnp.float32), by_row),
                plgpu.layout_cast(jnp.zeros((rows,), jnp.float32), by_row),
            )
            plgpu.barrier_wait(tile_arrived)
            unmasked = jnp.minimum(lax.div(jnp.maximum(item.reach, 0), block * group), item.blocks)
            state = lax.fori_loop(0, unmasked, partial(run_block, masked=False), state)
            state = lax.fori_loop(unmasked, item.blocks, partial(run_block, masked=True), state)
            part, sums[...] = conclude(state)
            tile[...] = part.astype(q.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile, parts_ref.at[index])
            plgpu.copy_smem_to_gmem(sums, sums_ref.at[index])
            plgpu.wait_smem_to_gmem(0)

    count = len(items.blocks)
    out = (
        jax.ShapeDtypeStruct((count, rows, dim), q.dtype),
        jax.ShapeDtypeStruct((count, rows), jnp.float32),
    )
    scratch = [
        operand((1, rows, dim), q.dtype),
        plgpu.SMEM((rows,), jnp.float32),
        operand((1, block, dim), pool.dtype),
        operand((block, dim), pool.dtype),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=per_block),
        plgpu.Barrier(num_arrivals=per_block),
    ]
    return launch(attend_item, count, out, scratch, backend.interpret)(q, pool, table, jnp.stack(items))
