"""One-token segments in XLA: a loop whose trip count follows them, over a few in lockstep."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule.reference import Tokens, step
from pallas_kernels.delta_rule.state import StateSegments, read_states, write_states
from pallas_kernels.pages import Pool

ACCELERATOR_LANES = 8


def decode(
    tokens: Tokens, pool: Pool, segments: StateSegments, backend: Backend
) -> tuple[Float[Array, "segments heads value_dim"], Pool]:
    """Advance each one-token segment by its entry of the prepared `tokens`. Other segments' outputs are undefined."""
    count = len(segments.length)
    lanes = 1 if backend.platform == "cpu" else min(ACCELERATOR_LANES, count)
    decoding = segments.length == 1
    (order,) = jnp.nonzero(decoding, size=count + -count % lanes, fill_value=count)

    def run_lanes(index: Array, carry: tuple[Array, Pool]) -> tuple[Array, Pool]:
        out, pool = carry
        chosen = lax.dynamic_slice_in_dim(order, index * lanes, lanes)
        pages = segments.pages.at[chosen].get(mode="clip")
        states, result = step(read_states(pool, pages, tokens.state_shape), tokens.take(chosen))
        return out.at[chosen].set(result, mode="drop"), write_states(pool, pages, states, chosen < count)

    return lax.fori_loop(0, (decoding.sum() + lanes - 1) // lanes, run_lanes, (jnp.zeros_like(tokens.v), pool))
