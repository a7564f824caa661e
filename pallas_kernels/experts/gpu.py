"""The experts' product for Mosaic GPU on Hopper: one warpgroup multiplies one tile by a strip of its expert.

JAX's `ragged_dot_mgpu` does not serve: it runs a whole product for each empty group, and in a decoding step most are.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Backend
from pallas_kernels.experts.groups import Tiles, combine, group, tile
from pallas_kernels.mosaic_gpu import launch, operand

# 64 rows are one wgmma, and TMA addresses shared-memory tiles of 8 rows.
HEIGHT, ALIGN = 64, 8
STRIP, DEPTH, STAGES = 128, 64, 4
"""A stage is 24 KiB, so two programs share a multiprocessor, and one copies while the other starts or ends."""


def _product(
    rows: Float[Array, "rows inputs"],
    matrices: Float[Array, "experts outputs inputs"],
    tiles: Tiles,
    gated: bool,
    interpret: bool,
) -> Float[Array, "rows width"]:
    """If `gated`, half of a strip is gate rows and half is their up rows, and the result is SiLU(gate) * up."""
    parts = 2 if gated else 1
    columns, strips, steps = STRIP // parts, matrices.shape[1] // STRIP, rows.shape[1] // DEPTH
    width, stages = columns * strips, min(STAGES, steps)

    def multiply_tile(rows_ref: Any, matrices_ref: Any, tiles_ref: Any, out_ref: Any, *scratch: Any) -> None:
        left, right, staged, arrived = scratch
        program = lax.axis_index("program")
        expert, start, size = (tiles_ref[field, lax.div(program, strips)] for field in range(len(Tiles._fields)))
        start, column = pl.multiple_of(start, ALIGN), lax.rem(program, strips) * columns

        def fetch(step: Array | int, stage: Array | int) -> None:
            span = pl.ds(step * DEPTH, DEPTH)
            plgpu.copy_gmem_to_smem(rows_ref.at[pl.ds(start, HEIGHT), span], left.at[stage], arrived.at[stage])
            for part in range(parts):
                source = matrices_ref.at[expert, pl.ds(part * width + column, columns), span]
                plgpu.copy_gmem_to_smem(source, right.at[stage, part], arrived.at[stage])

        def multiply(*accumulators: Any) -> list[Array]:
            @pl.loop(0, steps)
            def _step(step: Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(arrived.at[stage])
                for part, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, left.at[stage], right.at[stage, part].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))

            return [accumulator[...] for accumulator in accumulators]

        @pl.when(size > 0)
        def _run() -> None:
            for stage in range(stages):
                fetch(stage, stage)
            results = pl.run_scoped(multiply, *[plgpu.ACC((HEIGHT, columns), jnp.float32)] * parts)
            staged[...] = (jax.nn.silu(results[0]) * results[1] if gated else results[0]).astype(rows.dtype)
            plgpu.commit_smem()
            for row in range(0, HEIGHT, ALIGN):
                # The rows past this tile's size belong to other programs.
                @pl.when(row < size)
                def _store(row: int = row) -> None:
                    target = out_ref.at[pl.ds(start + row, ALIGN), pl.ds(column, columns)]
                    plgpu.copy_smem_to_gmem(staged.at[pl.ds(row, ALIGN)], target)

            plgpu.wait_smem_to_gmem(0)

    scratch = [
        operand((stages, HEIGHT, DEPTH), rows.dtype),
        operand((stages, parts, columns, DEPTH), rows.dtype),
        operand((HEIGHT, columns), rows.dtype),
        plgpu.Barrier(num_arrivals=1 + parts, num_barriers=stages),
    ]
    out = jax.ShapeDtypeStruct((len(rows), width), rows.dtype)
    return launch(multiply_tile, len(tiles.size) * strips, out, scratch, interpret)(rows, matrices, jnp.stack(tiles))


def experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Float[Array, "experts twice_inner hidden"],
    down: Float[Array, "experts hidden inner"],
    chosen: Int[Array, "tokens k"],
    weights: Float32[Array, "tokens k"],
    backend: Backend,
) -> Float[Array, "tokens hidden"]:
    groups = group(chosen, len(down), ALIGN, spare=HEIGHT)
    tiles = tile(groups, HEIGHT)
    inner = _product(x[groups.token], gate_up, tiles, gated=True, interpret=backend.interpret)
    return combine(_product(inner, down, tiles, gated=False, interpret=backend.interpret), groups, weights)
