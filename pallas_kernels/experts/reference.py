"""The experts' product in plain `jax.numpy`. Every token meets every expert, so it suits only small checks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int


def experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Float[Array, "experts twice_inner hidden"],
    down: Float[Array, "experts hidden inner"],
    chosen: Int[Array, "tokens k"],
    weights: Float32[Array, "tokens k"],
) -> Float[Array, "tokens hidden"]:
    def add(total: Array, expert: tuple[Array, Array, Array]) -> tuple[Array, None]:
        index, first, second = expert
        gate, up = jnp.split(jnp.matmul(x.astype(float), first.astype(float).T, precision="highest"), 2, axis=1)
        result = jnp.matmul(jax.nn.silu(gate) * up, second.astype(float).T, precision="highest")
        return total + jnp.where((chosen == index)[..., None], weights[..., None] * result[:, None], 0).sum(1), None

    return jax.lax.scan(add, jnp.zeros(x.shape), (jnp.arange(len(down)), gate_up, down))[0].astype(x.dtype)
