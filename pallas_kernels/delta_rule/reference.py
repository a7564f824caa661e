"""The gated delta rule in plain `jax.numpy`, one token at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.state import StateSegments, read_states, write_states
from pallas_kernels.pages import Pool

NORM_EPSILON = 1e-6


def inverse_norm(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch"]:
    return lax.rsqrt((x * x).sum(axis=-1) + NORM_EPSILON)


class Tokens(NamedTuple):
    """What the rule takes from each token."""

    q: Float[Array, "*tokens key_heads key_dim"]
    k: Float[Array, "*tokens key_heads key_dim"]
    v: Float[Array, "*tokens heads value_dim"]
    log_decay: Float[Array, "*tokens heads"]
    beta: Float[Array, "*tokens heads"]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.v.shape[-2], self.v.shape[-1], self.k.shape[-1]

    def take(self, index: Array) -> "Tokens":
        return Tokens(*(field.at[index].get(mode="clip") for field in self))

    def normalised(self) -> "Tokens":
        """In float32, with unit keys and scaled queries."""
        q, k, *rest = (field.astype(jnp.float32) for field in self)
        q, k = (x * inverse_norm(x)[..., None] for x in (q, k))
        return Tokens(q * k.shape[-1] ** -0.5, k, *rest)

    def prepared(self) -> "Tokens":
        """Normalised, with a key and a query for each value head."""
        q, k, v, log_decay, beta = self.normalised()
        q, k = (jnp.repeat(x, v.shape[-2] // x.shape[-2], axis=-2) for x in (q, k))
        return Tokens(q, k, v, log_decay, beta)


def step(
    state: Float[Array, "*batch heads value_dim key_dim"], token: Tokens
) -> tuple[Float[Array, "*batch heads value_dim key_dim"], Float[Array, "*batch heads value_dim"]]:
    """The state after one prepared token, and that token's output."""
    q, k, v, log_decay, beta = token
    state *= jnp.exp(log_decay)[..., None, None]
    correction = beta[..., None] * (v - (state * k[..., None, :]).sum(axis=-1))
    state += correction[..., None] * k[..., None, :]
    return state, (state * q[..., None, :]).sum(axis=-1)


def gated_delta_rule(
    tokens: Tokens, pool: Pool, segments: StateSegments
) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
    def advance(states: Array, index: Array) -> tuple[Array, Array]:
        inside = (segments.start <= index) & (index < segments.start + segments.length)
        segment, live = inside.argmax(), inside.any()
        state, out = step(states[segment], tokens.take(index).prepared())
        return states.at[segment].set(jnp.where(live, state, states[segment])), jnp.where(live, out, 0)

    states, out = lax.scan(advance, read_states(pool, segments.pages, tokens.state_shape), jnp.arange(len(tokens.v)))
    return out.astype(tokens.v.dtype), write_states(pool, segments.pages, states, segments.length > 0)
