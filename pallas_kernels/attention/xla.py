"""Work items in XLA: loops whose trip counts follow the live rows, over a few items in lockstep."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.softmax import Running, absorb, conclude, logit_scale
from pallas_kernels.attention.work import MASKED, Items, Tiling
from pallas_kernels.backend import Backend
from pallas_kernels.gather import gather_pages
from pallas_kernels.pages import Pool


def tilings(tokens: int, group: int, backend: Backend) -> tuple[Tiling, ...]:
    """For decoding tokens, and for longer segments if the step can hold one."""
    rows = min(tokens, 64) * group
    if backend.platform == "cpu":
        both = Tiling(group, 1, 512), Tiling(rows, 1, 512)
    else:
        both = (
            Tiling(group, 1, 1024, spread=256, max_splits=16),
            Tiling(rows, 1, 1024, spread=64, max_splits=4),
        )
    return both[:tokens]


def _lanes(group: int, tiling: Tiling, backend: Backend) -> int:
    """How many items run in lockstep: few enough for a CPU's cache, or enough to fill an accelerator."""
    if backend.platform == "cpu":
        return 6 if tiling.rows == group else 3
    return tiling.spread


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
    per_block, lanes = tiling.block // page_size, min(_lanes(group, tiling, backend), len(items.blocks))
    items = jax.tree.map(lambda field: jnp.pad(field, (0, -len(field) % lanes)), items)

    def product(subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)

    def run_lanes(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        item: Items = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, index * lanes, lanes), items)
        tile = jax.vmap(lambda head, row: lax.dynamic_slice(q, (head, row, 0), (1, tiling.rows, dim))[0])(
            item.head, item.row
        )
        limit = item.reach[:, None] + jnp.arange(tiling.rows)[None]
        limit = jnp.minimum(limit // group, (item.blocks * tiling.block - 1)[:, None])

        def run_block(block: Array, state: Running) -> Running:
            entries = item.first_page[:, None] + block * per_block + jnp.arange(per_block)[None]
            pages = table.at[jnp.minimum(entries, item.last_page[:, None])].get(mode="promise_in_bounds")
            if backend.gather_path(pool) == "xla":
                k, v = (pool.at[pages, i].get(mode="promise_in_bounds") for i in (0, 1))
            else:
                k, v = jnp.unstack(gather_pages(pool, pages, backend), axis=2)
            logits = product("nrd,nkd->nrk", tile, k.reshape(lanes, -1, dim)) * logit_scale(dim)
            seen = jnp.arange(tiling.block)[None, None] <= limit[..., None] - block * tiling.block
            state, weights = absorb(state, jnp.where(seen, logits, -jnp.inf))
            update = product("nrk,nkd->nrd", weights.astype(pool.dtype), v.reshape(lanes, -1, dim))
            return state._replace(weighted=state.weighted + update)

        empty = Running(jnp.zeros(tile.shape), jnp.full(limit.shape, MASKED), jnp.zeros(limit.shape))
        part, log2_sum = conclude(lax.fori_loop(0, item.blocks.max(), run_block, empty))
        return (
            lax.dynamic_update_slice_in_dim(results[0], part.astype(q.dtype), index * lanes, 0),
            lax.dynamic_update_slice_in_dim(results[1], log2_sum, index * lanes, 0),
        )

    shape = (len(items.blocks), tiling.rows)
    rounds = ((items.blocks > 0).sum() + lanes - 1) // lanes
    return lax.fori_loop(0, rounds, run_lanes, (jnp.zeros((*shape, dim), q.dtype), jnp.zeros(shape)))
