"""The experts' product for Mosaic TPU: two grouped products of JAX's megablox, which visits no empty group."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Backend
from pallas_kernels.experts.groups import combine, group

HEIGHT, LANES, MAX_BLOCK = 128, 128, 1024
"""A block of weights is at most 2 MiB, so two of each operand fit the smallest vector memory."""


def _block(size: int) -> int:
    return max(block for block in range(LANES, MAX_BLOCK + 1, LANES) if size % block == 0)


def experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Float[Array, "experts twice_inner hidden"],
    down: Float[Array, "experts hidden inner"],
    chosen: Int[Array, "tokens k"],
    weights: Float32[Array, "tokens k"],
    backend: Backend,
) -> Float[Array, "tokens hidden"]:
    groups = group(chosen, len(down), align=1, spare=-chosen.size % HEIGHT)
    interpret: Any = pltpu.InterpretParams() if backend.interpret else False

    def product(rows: Array, matrices: Array, dtype: Any) -> Array:
        tiling = HEIGHT, _block(matrices.shape[2]), _block(matrices.shape[1])
        return gmm(rows, matrices, groups.size, dtype, tiling, transpose_rhs=True, interpret=interpret)

    gate, up = jnp.split(product(x[groups.token], gate_up, jnp.float32), 2, axis=1)
    return combine(product((jax.nn.silu(gate) * up).astype(x.dtype), down, x.dtype), groups, weights)
