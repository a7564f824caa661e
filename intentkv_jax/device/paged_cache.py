"""The cache on the device, and the small programs that maintain it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from intentkv_jax.cache.limits import Limits
from intentkv_jax.model.split import PARTS, TensorSplit
from pallas_kernels import Backend, Pool, gather_pages


def table_entries(limits: Limits) -> int:
    """On one device. The TPU kernel reads the table in windows of 1,024 entries."""
    entries = limits.max_sequences * limits.own_heads * limits.table_width
    return entries + -entries % 1024


class PagedCache(NamedTuple):
    """Each device has its own part of every array, with its own sentinel.

    The host numbers pages and entries through all the parts, and each device picks out its own.
    """

    pool: Pool
    table: Int[Array, " entries"]
    """The live pages of each seat's heads, in order: `table_width` entries for each (seat, head)."""
    residuals: Float[Array, "pages page_size"] | None = None
    """What the policy noted of each row when it was written."""

    @classmethod
    def create(cls, limits: Limits, split: TensorSplit, dtype: DTypeLike, annotated: bool) -> "PagedCache":
        pages, parts = limits.pool_pages + limits.devices, split.sharding(PARTS)
        return cls(
            jnp.zeros((pages, 2, limits.page_size, split.config.head_dim), dtype, device=parts),
            jnp.zeros(limits.devices * table_entries(limits), jnp.int32, device=parts),
            jnp.zeros((pages, limits.page_size), device=parts) if annotated else None,
        )


def set_entries(
    cache: PagedCache, entries: Int[Array, " n"], pages: Int[Array, " n"], split: TensorSplit
) -> PagedCache:
    entries, pages = split.own_index(entries, cache.table), split.own_index(pages, cache.pool)
    return cache._replace(table=cache.table.at[entries].set(pages, mode="drop"))


def add_pages(cache: PagedCache, entries: Int[Array, " n"], pages: Int[Array, " n"], split: TensorSplit) -> PagedCache:
    """Hand out fresh pages. They are cleared because a masked NaN would still reach the output: 0 * NaN."""
    pool = cache.pool.at[split.own_index(pages, cache.pool)].set(0, mode="drop")
    return set_entries(cache._replace(pool=pool), entries, pages, split)


def copy_pages(
    cache: PagedCache, source: Int[Array, " heads"], target: Int[Array, " heads"], split: TensorSplit, backend: Backend
) -> PagedCache:
    source, target = (split.own_index(split.own_heads(pages, 0), cache.pool) for pages in (source, target))
    # Fused with the write, the read would make XLA copy the whole pool.
    rows = jax.lax.optimization_barrier(gather_pages(cache.pool, source, backend))
    if cache.residuals is not None:
        residuals = jax.lax.optimization_barrier(cache.residuals[source])
        cache = cache._replace(residuals=cache.residuals.at[target].set(residuals))
    return cache._replace(pool=cache.pool.at[target].set(rows))
