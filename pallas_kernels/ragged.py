"""Index arithmetic for groups of uneven size that lie end to end."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def ceil_div(a: Array, b: Array | int) -> Array:
    return (a + b - 1) // b


def owners(counts: Int[Array, " owners"], size: int) -> tuple[Int[Array, " size"], Int[Array, " size"]]:
    """With `counts[i]` places for owner i, laid end to end: each place's owner, and its rank there.

    Places past the end go to the last owner, with ranks from its count upward.
    """
    ends = jnp.cumsum(counts)
    places = jnp.arange(size)
    owner = jnp.minimum(jnp.searchsorted(ends, places, side="right", method="compare_all"), len(counts) - 1)
    return owner, places - (ends - counts)[owner]
