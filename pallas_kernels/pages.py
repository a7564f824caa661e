"""The layout of the pool."""

from jaxtyping import Array, Float

Pool = Float[Array, "pool_pages 2 page_size dim"]
"""A page is rows of one KV head of one layer: its keys, then its values."""

SENTINEL = 0
"""The page that evicted positions map to. It is masked, so what it holds never matters."""
