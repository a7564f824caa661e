"""Work items for Mosaic GPU on Hopper: one warpgroup an item, with pages arriving by TMA."""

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

STAGES = 2
SPREAD = 800
BLOCK = 64
SPLITS = 8


def tiling(tokens: int, interpret: bool) -> Tiling:
    # 64 rows are one wgmma, and TMA addresses shared-memory tiles of 8 rows.
    if interpret:
        return Tiling(rows=64, align=8, block=64, spread=4, max_splits=2)
    if tokens <= 16:
        # A few sequences have too few heads to fill the chip, so each is cut finer.
        return Tiling(rows=64, align=8, block=BLOCK, spread=264, max_splits=32)
    return Tiling(rows=64, align=8, block=BLOCK, spread=SPREAD, max_splits=SPLITS)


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

    def body(q_ref: Any, pool_ref: Any, table_ref: Any, items_ref: Any, *refs: Any) -> None:
        parts_ref, sums_ref, tile, sums, keys, values, tile_arrived, keys_arrived, values_arrived = refs
        index = lax.axis_index("program")
        item = Items(*(items_ref[field, index] for field in range(len(Items._fields))))

        def look_up(step: Array | int) -> list[Array]:
            first = item.first_page + step * per_block
            return [table_ref[jnp.minimum(first + i, item.last_page)] for i in range(per_block)]

        def fetch(step: Array | int, stage: Array | int, pages: list[Array], half: int) -> None:
            buffer, arrived = ((keys, keys_arrived), (values, values_arrived))[half]

            @pl.when(step < item.blocks)
            def _copy() -> None:
                for i, page in enumerate(pages):
                    target = buffer.at[stage, pl.ds(i * page_size, page_size)]
                    plgpu.copy_gmem_to_smem(pool_ref.at[page, half], target, arrived.at[stage])

        def run_block(step: Array, state: Running, masked: bool) -> Running:
            stage = lax.rem(step, STAGES)
            # Read early, so that the table's latency hides behind this block's products.
            upcoming = look_up(step + STAGES)

            def multiply(accumulator: Any) -> Array:
                plgpu.wgmma(accumulator, tile, keys.at[stage].transpose((1, 0)))
                return accumulator[...]

            plgpu.barrier_wait(keys_arrived.at[stage])
            logits = pl.run_scoped(multiply, plgpu.ACC((rows, block), jnp.float32)) * logit_scale(dim)
            fetch(step + STAGES, stage, upcoming, 0)
            if masked:
                row, key = (
                    plgpu.broadcasted_iota(jnp.int32, logits.shape, axis, layout=plgpu.Layout.WGMMA)
                    for axis in (0, 1)
                )
                logits = jnp.where((key + step * block) * group <= row + item.reach, logits, -jnp.inf)
            state, weights = absorb(state, logits)
            weights = weights.astype(pool.dtype)
            plgpu.barrier_wait(values_arrived.at[stage])
            weighted = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values.at[stage]))(
                plgpu.ACC.init(state.weighted)
            )
            fetch(step + STAGES, stage, upcoming, 1)
            return state._replace(weighted=weighted)

        @pl.when(item.blocks > 0)
        def _run() -> None:
            window = pl.ds(pl.multiple_of(item.row, tiling.align), rows)
            plgpu.copy_gmem_to_smem(q_ref.at[item.head, window], tile, tile_arrived)
            for stage, pages in enumerate([look_up(stage) for stage in range(STAGES)]):
                fetch(stage, stage, pages, 0)
                fetch(stage, stage, pages, 1)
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
        operand((rows, dim), q.dtype),
        plgpu.SMEM((rows,), jnp.float32),
        operand((STAGES, block, dim), pool.dtype),
        operand((STAGES, block, dim), pool.dtype),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=per_block, num_barriers=STAGES),
        plgpu.Barrier(num_arrivals=per_block, num_barriers=STAGES),
    ]
    return launch(body, count, out, scratch, backend.interpret)(q, pool, table, jnp.stack(items))
