"""A warpgroup holds one tile of a state in registers: 64 rows of one head, which change on their own."""

from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Shaped

from pallas_kernels.pages import Pool

ROWS = 64
H100_CORES = 132


def resident_programs(items: int, per_core: int, interpret: bool) -> int:
    """As many as run at once. They stride over the live items, so that padding costs nothing."""
    return min(items, 2 if interpret else per_core * getattr(jax.devices()[0], "core_count", H100_CORES))


def by_row(pool: Pool, key_dim: int) -> Any:
    """A reference to the pool, with each half of a page as rows of a state."""
    return jax.new_ref(pool.reshape(len(pool), 2, -1, key_dim))


def copies_per_tile(pool_ref: Any) -> int:
    return 2 * max(ROWS // pool_ref.shape[2], 1)


def find(pool_ref: Any, pages_ref: Any, segment: Array, tile: Array) -> list[tuple[Array, Array]]:
    """The page, and the row in it, of each piece of a tile."""
    page_rows = pool_ref.shape[2]
    rows = [tile * ROWS + offset for offset in range(0, ROWS, page_rows)]
    return [(pages_ref[segment, lax.div(row, page_rows)], lax.rem(row, page_rows)) for row in rows]


def pieces(pool_ref: Any, places: list[tuple[Array, Array]], *halves: Any) -> Iterator[tuple[Any, Any]]:
    """Each piece of a tile in the pool, with its part of the buffer for the upper or the lower halves."""
    size = ROWS // len(places)
    for i, (page, row) in enumerate(places):
        for half, buffer in enumerate(halves):
            yield pool_ref.at[page, half, pl.ds(pl.multiple_of(row, size), size)], buffer.at[pl.ds(i * size, size)]


def along(axis: int, vector: Shaped[Array, " n"], width: int = ROWS) -> Shaped[Array, "rows width"]:
    """A matrix in registers that has `vector` along `axis`, and repeats it along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, width), (axis,)), plgpu.Layout.WGMMA)
