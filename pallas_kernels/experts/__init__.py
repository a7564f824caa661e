"""The experts' product of a mixture-of-experts layer."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Backend, Path

__all__ = ["experts_path", "routed_experts"]


def experts_path(gate_up: Array | jax.ShapeDtypeStruct, backend: Backend) -> Path:
    _, twice_inner, hidden = gate_up.shape
    if backend.kernels == "mosaic-tpu":
        # megablox would round float32 operands to bfloat16, and the TPU has no float16.
        fits = gate_up.dtype == jnp.bfloat16 and hidden % 128 == 0 and twice_inner % 256 == 0
    else:
        fits = gate_up.dtype.itemsize == 2 and hidden % 128 == 0 and twice_inner % 128 == 0
    return backend.path("experts", fits)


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
    match experts_path(gate_up, backend):
        case "mosaic-gpu":
            from pallas_kernels.experts.gpu import experts
        case "mosaic-tpu":
            from pallas_kernels.experts.tpu import experts
        case "xla":
            from pallas_kernels.experts.xla import experts
    return experts(x, gate_up, down, chosen, weights, backend)
