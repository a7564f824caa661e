"""The Qwen and Llama decoder over one flat batch of tokens. The caller supplies attention."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

# Linen, because `flax.nnx` (0.12.12) cannot be imported beside jax 0.12.2.
from flax import linen as nn
from flax import struct, traverse_util
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.rope import Rotation, rotate
from intentkv_jax.model.shards import fetch, place, weight_spec
from intentkv_jax.model.split import AXIS, TensorSplit

type Queries = Float[Array, "tokens heads dim"]
type Rows = Float[Array, "tokens kv_heads dim"]
type Hidden = Float[Array, "tokens hidden"]


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every weight of the decoder, by its attribute path.

    Matrices are [out, in]. XLA's CPU back end multiplies those at least as fast as [in, out], checkpoints
    need no transposing, and a tied embedding serves as the output head as it is.
    """
    hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
    layer: dict[str, tuple[int, ...]] = {"attention_norm.weight": (hidden,), "mlp_norm.weight": (hidden,)}
    for name, outputs, inputs, has_bias in (
        ("qkv", (config.num_heads + 2 * config.num_kv_heads) * dim, hidden, config.qkv_bias),
        ("output", hidden, config.num_heads * dim, config.output_bias),
        ("gate_up", 2 * inner, hidden, config.mlp_bias),
        ("down", hidden, inner, config.mlp_bias),
    ):
        layer[f"{name}.weight"] = (outputs, inputs)
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    if config.qk_norm:
        layer |= {"q_norm.weight": (dim,), "k_norm.weight": (dim,)}

    shapes: dict[str, tuple[int, ...]] = {"embedding": (config.vocab_size, hidden), "norm.weight": (hidden,)}
    if not config.tied_embeddings:
        shapes["head"] = (config.vocab_size, hidden)
    for index in range(config.num_layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _project(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    # Accelerators round float32 operands to TF32 or bfloat16 unless they are told not to.
    precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jax.lax.dot_general(x, weight, (((1,), (1,)), ((), ())), precision, preferred_element_type=dtype)


class Linear(nn.Module):
    """Like every module here, it reads loaded weights and has no initialiser."""

    partial_sum: bool = False
    """Each device has only some of the inputs."""

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y = _project(x, self.get_variable("params", "weight"), x.dtype)
        y = jax.lax.psum(y, AXIS) if self.partial_sum else y
        return y + self.get_variable("params", "bias")[None] if self.has_variable("params", "bias") else y


class RMSNorm(nn.Module):
    eps: float

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        weight: Array = self.get_variable("params", "weight")
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (unit * jnp.broadcast_to(weight.astype(jnp.float32), x.shape)).astype(x.dtype)


class Block(nn.Module):
    """One layer, in two halves: before attention and after it. On several devices, it is one device's share."""

    config: ModelConfig
    devices: int

    def setup(self) -> None:
        self.qkv, self.gate_up = Linear(), Linear()
        self.output, self.down = (Linear(partial_sum=self.devices > 1) for _ in range(2))
        norms = (RMSNorm(self.config.norm_eps) for _ in range(4))
        self.attention_norm, self.q_norm, self.k_norm, self.mlp_norm = norms

    def before_attention(self, x: Hidden, rotation: Rotation) -> tuple[Queries, Rows, Rows]:
        config, kv_heads = self.config, self.config.num_kv_heads // self.devices
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.group * kv_heads, (config.group + 1) * kv_heads], axis=1)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, rotation).astype(x.dtype), rotate(k, rotation).astype(x.dtype), v

    def after_attention(self, x: Hidden, attended: Queries) -> Hidden:
        x = x + self.output(attended.reshape(len(x), -1).astype(x.dtype))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up)


class Layer(struct.PyTreeNode):
    """A block with its weights."""

    config: ModelConfig = struct.field(pytree_node=False)
    devices: int = struct.field(pytree_node=False)
    params: dict[str, Any]

    def before_attention(self, x: Hidden, rotation: Rotation) -> tuple[Queries, Rows, Rows]:
        """Queries and keys are rotated, but not scaled."""
        return Block(self.config, self.devices).bind({"params": self.params}).before_attention(x, rotation)

    def after_attention(self, x: Hidden, attended: Queries) -> Hidden:
        return Block(self.config, self.devices).bind({"params": self.params}).after_attention(x, attended)


class Decoder(struct.PyTreeNode):
    """A pytree of weights. A pass is `embed`, each layer's two halves around attention, then `finish`.

    Layers are kept apart, because a scan over stacked weights copies each layer's weights out on every step.
    On several devices `embed` and the layers run within `split.on_each`, and `logits` outside it.
    """

    split: TensorSplit = struct.field(pytree_node=False)
    embedding: Float[Array, "vocab hidden"]
    layers: tuple[Layer, ...]
    norm: dict[str, Array]
    head: Float[Array, "vocab hidden"] | None

    @classmethod
    def from_weights(cls, split: TensorSplit, weights: Mapping[str, Any]) -> Self:
        """`weights` holds the arrays that `weight_shapes` lists, placed for `split`, all of one dtype."""
        config, tree = split.config, traverse_util.unflatten_dict(dict(weights), sep=".")
        layers = tuple(Layer(config, split.devices, tree["layers"][str(index)]) for index in range(config.num_layers))
        return cls(split, tree["embedding"], layers, tree["norm"], tree.get("head"))

    @classmethod
    def random(cls, config: ModelConfig, dtype: DTypeLike, seed: int = 0, devices: int = 1) -> Self:
        """Random weights that keep activations near unit size, made on the device."""
        key, split, weights = jax.random.key(seed), TensorSplit.over(config, devices), {}
        for index, (name, shape) in enumerate(weight_shapes(config).items()):
            if len(shape) == 2:
                weight = _random_matrix(key, index, shape, jnp.dtype(dtype))
            else:
                weight = jnp.full(shape, 0 if name.endswith(".bias") else 1, dtype)
            weights[name] = jax.device_put(weight, split.sharding(weight_spec(split, name)))
        return cls.from_weights(split, weights)

    @property
    def config(self) -> ModelConfig:
        return self.split.config

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def names(self) -> Self:
        """The same tree, with each weight's name in its place."""
        names = self.from_weights(self.split, {name: name for name in weight_shapes(self.config)})
        return names.replace(layers=names.layers[: len(self.layers)])

    @property
    def specs(self) -> Self:
        return jax.tree.map(partial(weight_spec, self.split), self.names)

    def first_rows(self, count: int) -> list[tuple[tuple[int, ...], np.ndarray]]:
        """Each matrix's shape and first rows, as they are stored."""
        weights = zip(jax.tree.leaves(self.names), jax.tree.leaves(self), strict=True)
        return [(weight.shape, fetch(self.split, name, weight, count)) for name, weight in weights if weight.ndim == 2]

    def with_heads_as(self, split: TensorSplit) -> Self:
        """The same model, with its heads dealt to the same devices in another order. This one is used up."""

        def move(name: str, weight: Array) -> Array:
            if not (".qkv." in name or name.endswith(".output.weight")):
                return weight
            stored = fetch(self.split, name, weight)
            # The copy takes the same place. A hole in each layer would leave no block large enough for the pool.
            weight.delete()
            return place(split, name, stored)

        return self if split == self.split else jax.tree.map(move, self.names, self).replace(split=split)

    def embed(self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]) -> tuple[Hidden, Rotation]:
        if len(self.embedding) == self.config.vocab_size:
            x = self.embedding[tokens]
        else:
            own = self.embedding.at[self.split.own_index(tokens, self.embedding)].get(mode="fill", fill_value=0)
            x = jax.lax.psum(own, AXIS)
        return x, self.config.rope.rotation(positions, self.config.head_dim)

    def finish(self, x: Hidden) -> Hidden:
        return RMSNorm(self.config.norm_eps).bind({"params": self.norm})(x)

    def logits(self, hidden: Hidden) -> Float32[Array, "tokens vocab"]:
        head = self.embedding if self.head is None else self.head
        return _project(hidden.astype(head.dtype), head, jnp.float32)


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _random_matrix(
    key: PRNGKeyArray, index: int, shape: tuple[int, int], dtype: DTypeLike
) -> Float[Array, "outputs inputs"]:
    bound = (3 / shape[1]) ** 0.5  # A variance of 1 / inputs.
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound).astype(dtype)
