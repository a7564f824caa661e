"""The paper's residual head: equations 4 to 6."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float

HEADS, WIDTH, HIDDEN, ALPHA_LIMIT = 4, 128, 256, 5.0
CANDIDATES_AT_ONCE = 256


class Features(NamedTuple):
    """Keys and QueryMemory are means over all layers and heads."""

    keys: Float[Array, "candidates dim"]
    memory: Float[Array, " dim"]
    rule: Float[Array, " candidates"]
    input_keys: Float[Array, "rows dim"]
    in_input: Bool[Array, " rows"]
    """Which of `input_keys` belong to the current input."""


class Residual(nn.Module):
    """Gives each candidate's score. Its last layer starts at zero, so at first that is the rule score."""

    cross_attention: bool = True

    @nn.compact
    def __call__(self, features: Features) -> Float[Array, " candidates"]:
        keys, memory = features.keys, jnp.broadcast_to(features.memory, features.keys.shape)
        phi = jnp.concatenate([keys, memory, keys * memory, features.rule[:, None]], axis=1)  # Equation 5.

        def project(name: str, x: Array) -> Array:
            return nn.Dense(WIDTH, name=name)(x).reshape(len(x), HEADS, -1)

        q, k, v = project("query", phi), project("key", features.input_keys), project("value", features.input_keys)

        def read(query: Float[Array, "heads width"]) -> Float[Array, "heads width"]:
            logits = jnp.einsum("hd,nhd->hn", query, k) * query.shape[1] ** -0.5
            return jnp.einsum("hn,nhd->hd", jax.nn.softmax(logits, where=features.in_input[None]), v)

        # In blocks that the gradient computes again, so that no attention matrix is ever whole.
        context = jnp.zeros_like(q)
        if self.cross_attention:
            context = jax.lax.map(jax.checkpoint(read), q, batch_size=CANDIDATES_AT_ONCE)  # Equation 6.
        hidden = nn.Dense(HIDDEN, name="hidden")(jnp.concatenate([phi, context.reshape(len(q), -1)], axis=1))
        correction = nn.Dense(1, kernel_init=nn.initializers.zeros, name="output")(nn.gelu(hidden, approximate=False))
        alpha = jnp.clip(self.param("alpha", nn.initializers.ones, ()), -ALPHA_LIMIT, ALPHA_LIMIT)
        return features.rule + alpha * correction[:, 0]  # Equation 4.


def initial_params(dim: int, seed: int) -> dict:
    rows = jnp.zeros((1, dim))
    return dict(
        Residual().init(jax.random.key(seed), Features(rows, rows[0], rows[:, 0], rows, rows[:, 0] == 0))["params"]
    )
