"""The experts' product of a mixture-of-experts layer."""

from functools import partial

import jax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Backend, Path
from pallas_kernels.experts import xla

__all__ = ["experts_path", "routed_experts"]


def experts_path(gate_up: Array | jax.ShapeDtypeStruct, backend: Backend) -> Path:
    return "xla"


# Under its own jit, the layers of a model share one trace and one lowering of the kernel.
@partial(jax.jit, static_argnames="backend")
def routed_experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Float[Array, "experts twice_inner hidden"],
    down: Float[Array, "experts hidden inner"],
    chosen: Int[Array, "tokens k"],
    weights: Float32[Array, "tokens k"],
    backend: Backend,
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum of `down(silu(gate(x)) * up(x))` over its chosen experts. Gate rows come first.

    An id outside [0, experts) is skipped, whatever its weight. Only experts that a token chose are read.
    """
    return xla.experts(x, gate_up, down, chosen, weights, backend)
