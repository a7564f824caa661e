"""The cache on the device, and the small programs that maintain it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from intentkv_jax.scheduling.limits import Limits
from pallas_kernels import Backend, Pool, gather_pages

NOWHERE = 2**31 - 1
"""Pads a list of indices: writes to it are dropped."""


class PagedCache(NamedTuple):
    pool: Pool
    table: Int[Array, " entries"]
    """The live pages of each seat's heads, in order: `table_width` entries for each (seat, head)."""
    residuals: Float[Array, "pages page_size"] | None = None
    """What the policy noted of each row when it was written."""

    @classmethod
    def create(cls, limits: Limits, head_dim: int, dtype: DTypeLike, annotated: bool) -> "PagedCache":
        entries = limits.max_sequences * limits.heads * limits.table_width
        return cls(
            jnp.zeros((limits.pool_pages + 1, 2, limits.page_size, head_dim), dtype),
            # The TPU kernel reads the table in windows of 1,024 entries.
            jnp.zeros(entries + -entries % 1024, jnp.int32),
            jnp.zeros((limits.pool_pages + 1, limits.page_size)) if annotated else None,
        )


def set_entries(cache: PagedCache, entries: Int[Array, " n"], pages: Int[Array, " n"]) -> PagedCache:
    return cache._replace(table=cache.table.at[entries].set(pages, mode="drop"))


def add_pages(cache: PagedCache, entries: Int[Array, " n"], pages: Int[Array, " n"]) -> PagedCache:
    """Hand out fresh pages. They are cleared because a masked NaN would still reach the output: 0 * NaN."""
    return set_entries(cache._replace(pool=cache.pool.at[pages].set(0, mode="drop")), entries, pages)


def copy_pages(
    cache: PagedCache, source: Int[Array, " heads"], target: Int[Array, " heads"], backend: Backend
) -> PagedCache:
    # Fused with the write, the read would make XLA copy the whole pool.
    rows = jax.lax.optimization_barrier(gather_pages(cache.pool, source, backend))
    if cache.residuals is not None:
        residuals = jax.lax.optimization_barrier(cache.residuals[source])
        cache = cache._replace(residuals=cache.residuals.at[target].set(residuals))
    return cache._replace(pool=cache.pool.at[target].set(rows))
