"""The short causal convolution before the delta rule. Its state is a sequence's last inputs, in the pool's dtype."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.delta_rule.state import (
    PoolShape,
    StateSegments,
    check_pages,
    from_pages,
    read_pages,
    to_pages,
    write_pages,
)
from pallas_kernels.pages import Pool


def convolution_pages(channels: int, width: int, pool: PoolShape) -> int:
    """The pages that one layer's convolution state takes."""
    return -(-channels * (width - 1) // math.prod(pool.shape[1:]))


@jax.jit
def causal_convolution(
    x: Float[Array, "tokens channels"], weight: Float[Array, "channels width"], pool: Pool, segments: StateSegments
) -> tuple[Float[Array, "tokens channels"], Pool]:
    """A depthwise convolution in which each segment continues its own sequence. Padding tokens get zeros."""
    tokens, channels = x.shape
    kept = weight.shape[1] - 1
    check_pages(segments, convolution_pages(channels, kept + 1, pool))
    start, length, pages = segments
    earlier = from_pages(read_pages(pool, pages), (kept, channels))
    # Every input is rounded as the stored ones are, so that it does not matter where a step ends.
    rows = jnp.concatenate([x.astype(pool.dtype), earlier.reshape(-1, channels)])

    def inputs(segment: Int[Array, "..."], offset: Int[Array, "..."]) -> Float[Array, "... channels"]:
        row = jnp.where(offset >= 0, start[segment] + offset, tokens + (segment + 1) * kept + offset)
        return rows.at[row].get(mode="clip")

    segment, own_length = segments.of_tokens(tokens)
    offset = jnp.arange(tokens) - start[segment]
    taps = weight.astype(jnp.float32).T[:, None]
    y = sum(inputs(segment, offset - kept + i).astype(jnp.float32) * tap for i, tap in enumerate(taps))
    last = inputs(jnp.arange(len(start))[:, None], length[:, None] + jnp.arange(-kept, 0)[None])
    pool = write_pages(pool, pages, to_pages(last, pool.shape[1:]), length > 0)
    return jnp.where(own_length[:, None] > 0, y, 0).astype(x.dtype), pool
