"""The online softmax that every attention path runs, in base 2."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Running(NamedTuple):
    """A tile's state after some blocks of keys."""

    weighted: Float[Array, "*tile dim"]
    peak: Float[Array, "*tile"]
    total: Float[Array, "*tile"]


def logit_scale(dim: int) -> float:
    return math.log2(math.e) / math.sqrt(dim)


def _across(row_values: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(row_values, like.shape, tuple(range(row_values.ndim)))


def absorb(state: Running, logits: Float[Array, "*tile keys"]) -> tuple[Running, Float[Array, "*tile keys"]]:
    """The rescaled state and a block's weights. The caller adds weights @ values to `weighted`."""
    peak = jnp.maximum(state.peak, logits.max(axis=-1))
    fade = jnp.exp2(state.peak - peak)
    weights = jnp.exp2(logits - _across(peak, logits))
    weighted = state.weighted * _across(fade, state.weighted)
    return Running(weighted, peak, state.total * fade + weights.sum(axis=-1)), weights


def conclude(state: Running) -> tuple[Float[Array, "*tile dim"], Float[Array, "*tile"]]:
    """The attention output, and the base-2 logarithm of the softmax's sum."""
    total = jnp.maximum(state.total, 1e-30)
    return state.weighted * _across(1 / total, state.weighted), state.peak + jnp.log(total) * math.log2(math.e)
