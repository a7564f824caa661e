"""Decoders with random weights, made on the device."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from intentkv_jax.model import Decoder, ModelConfig, TensorSplit
from intentkv_jax.model.shards import weight_spec


@partial(jax.jit, static_argnames=("shape", "dtype", "sharding"))
def _random(key: jax.Array, index: int, shape: tuple[int, ...], dtype: DTypeLike, sharding: object) -> jax.Array:
    bound = (3 / shape[-1]) ** 0.5  # A variance of 1 / inputs.
    weight = jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound).astype(dtype)
    return jax.lax.with_sharding_constraint(weight, sharding) if sharding else weight


def random_decoder(config: ModelConfig, dtype: DTypeLike, seed: int = 0, devices: int = 1) -> Decoder:
    """Its activations stay near unit size."""
    key, split, weights = jax.random.key(seed), TensorSplit.over(config, devices), {}
    for index, (name, weight) in enumerate(config.weights.items()):
        kind, sharding = jnp.dtype(weight.dtype_in(dtype)), split.sharding(weight_spec(split, name))
        if len(weight.shape) > 1:
            weights[name] = _random(key, index, weight.shape, kind, sharding)
        else:
            weights[name] = jnp.full(weight.shape, not name.endswith("bias"), kind, device=sharding)
    return Decoder.from_weights(split, weights)
