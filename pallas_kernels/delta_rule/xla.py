"""One-token segments in XLA: a loop whose trip count follows them, over a few in lockstep."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule.reference import Tokens, step
from pallas_kernels.delta_rule.state import StateSegments, read_states, write_states
from pallas_kernels.pages import Pool
from pallas_kernels.ragged import ceil_div

ACCELERATOR_LANES = 8


def decode(
    tokens: Tokens, pool: Pool, segments: StateSegments, backend: Backend
) -> tuple[Float[Array, "segments heads value_dim"], Pool]:
    """Advance each one-token segment by its token. Other segments' outputs are undefined."""
    count = len(segments.length)
    lanes = 1 if backend.platform == "cpu" else min(ACCELERATOR_LANES, count)
    decoding = segments.length == 1
    (order,) = jnp.nonzero(decoding, size=count + -count % lanes, fill_value=count)

    def run_lanes(index: Array, carry: tuple[Array, Pool]) -> tuple[Array, Pool]:
        out, pool = carry
        chosen = lax.dynamic_slice_in_dim(order, index * lanes, lanes)
        start, _, pages = (field.at[chosen].get(mode="clip") for field in segments)
        states, result = step(read_states(pool, pages, tokens.state_shape), tokens.take(start).prepared())
        return out.at[chosen].set(result, mode="drop"), write_states(pool, pages, states, chosen < count)

    out = jnp.zeros((count, *tokens.v.shape[1:]), jnp.float32)
    return lax.fori_loop(0, ceil_div(decoding.sum(), lanes), run_lanes, (out, pool))
