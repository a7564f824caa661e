"""The stateful operations of Gated DeltaNet over a flat batch, with each sequence's state in pages of the pool."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend, Path
from pallas_kernels.delta_rule import chunked, xla
from pallas_kernels.delta_rule.convolution import causal_convolution, convolution_pages
from pallas_kernels.delta_rule.reference import Tokens
from pallas_kernels.delta_rule.state import PoolShape, StateSegments, check_pages, state_pages
from pallas_kernels.pages import Pool

__all__ = [
    "StateSegments",
    "causal_convolution",
    "convolution_pages",
    "delta_rule_path",
    "gated_delta_rule",
    "state_pages",
]


def delta_rule_path(heads: int, key_dim: int, value_dim: int, pool: PoolShape, backend: Backend) -> Path:
    """The path of one-token segments. Longer ones are matrix products in XLA everywhere."""
    return "xla"


# Under its own jit, the layers of a model share one trace and one lowering of the kernel.
@partial(jax.jit, static_argnames="backend")
def gated_delta_rule(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    pool: Pool,
    segments: StateSegments,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
    """Run each segment's tokens through its own state, which cleared pages start at zero.

    Queries and keys are normalised here. Consecutive value heads share a key head. Padding tokens get zeros.
    """
    tokens = Tokens(q, k, v, log_decay, beta)
    if v.shape[1] % k.shape[1]:
        raise ValueError(f"{v.shape[1]} value heads cannot share {k.shape[1]} key heads evenly")
    check_pages(segments, state_pages(*tokens.state_shape, pool))
    decoded, pool = xla.decode(tokens.take(segments.start).prepared(), pool, segments, backend)
    rows = jnp.where(segments.length == 1, segments.start, len(v))
    out = jnp.zeros_like(v).at[rows].set(decoded.astype(v.dtype), mode="drop")
    return chunked.prefill(tokens, out, pool, segments, backend) if len(v) > 1 else (out, pool)
