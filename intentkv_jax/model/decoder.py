"""The Qwen and Llama decoder over one flat batch of tokens. The caller supplies attention."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.rope import Rotation, rotate

type Queries = Float[Array, "tokens heads dim"]
type Rows = Float[Array, "tokens kv_heads dim"]
type Hidden = Float[Array, "tokens hidden"]
type Attend[Carry] = Callable[[Carry, int, Queries, Rows, Rows], tuple[Queries, Carry]]
"""(carry, layer, queries, keys, values) -> (output, carry). Queries and keys are rotated, but not scaled."""
type Weights = Mapping[str, Float[Array, "..."]]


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


class Linear(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = nnx.Param(weights[f"{name}.bias"]) if f"{name}.bias" in weights else None

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y = _project(x, self.weight[...], x.dtype)
        return y if self.bias is None else y + self.bias[...][None, :]


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (unit * jnp.broadcast_to(self.weight[...].astype(jnp.float32), x.shape)).astype(x.dtype)


class Layer(nnx.Module):
    """One block, in two halves: before attention and after it."""

    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        self.config = config
        self.attention_norm = RMSNorm(weights, f"{name}.attention_norm", config.norm_eps)
        self.qkv = Linear(weights, f"{name}.qkv")
        if config.qk_norm:
            self.q_norm = RMSNorm(weights, f"{name}.q_norm", config.norm_eps)
            self.k_norm = RMSNorm(weights, f"{name}.k_norm", config.norm_eps)
        self.output = Linear(weights, f"{name}.output")
        self.mlp_norm = RMSNorm(weights, f"{name}.mlp_norm", config.norm_eps)
        self.gate_up = Linear(weights, f"{name}.gate_up")
        self.down = Linear(weights, f"{name}.down")

    def before_attention(self, x: Hidden, rotation: Rotation) -> tuple[Queries, Rows, Rows]:
        config = self.config
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.num_heads, config.num_heads + config.num_kv_heads], axis=1)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, rotation).astype(x.dtype), rotate(k, rotation).astype(x.dtype), v

    def after_attention(self, x: Hidden, attended: Queries) -> Hidden:
        x = x + self.output(attended.reshape(len(x), -1).astype(x.dtype))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up)


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        """`weights` holds the arrays that `weight_shapes` lists, all of one dtype."""
        self.config = config
        self.embedding = nnx.Param(weights["embedding"])
        self.layers = nnx.List([Layer(config, weights, f"layers.{i}") for i in range(config.num_layers)])
        self.norm = RMSNorm(weights, "norm", config.norm_eps)
        self.head = None if config.tied_embeddings else nnx.Param(weights["head"])

    @classmethod
    def random(cls, config: ModelConfig, dtype: DTypeLike, seed: int = 0) -> Self:
        """Random weights that keep activations near unit size, made on the device."""
        key, weights = jax.random.key(seed), {}
        for index, (name, shape) in enumerate(weight_shapes(config).items()):
            if len(shape) == 2:
                weights[name] = _random_matrix(key, index, shape, jnp.dtype(dtype))
            else:
                weights[name] = jnp.full(shape, 0 if name.endswith(".bias") else 1, dtype)
        return cls(config, weights)

    def __call__[Carry](
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        attend: Attend[Carry],
        carry: Carry,
    ) -> tuple[Hidden, Carry]:
        """The hidden states after the final norm, and `carry` as the last layer's `attend` left it."""
        rotation = self.config.rope.rotation(positions, self.config.head_dim)
        x = self.embedding[...][tokens]
        # Unrolled, because a scan over stacked weights copies each layer's weights out on every step.
        for index, layer in enumerate(self.layers):
            attended, carry = attend(carry, index, *layer.before_attention(x, rotation))
            x = layer.after_attention(x, attended)
        return self.norm(x), carry

    def logits(self, hidden: Hidden) -> Float32[Array, "tokens vocab"]:
        head = (self.embedding if self.head is None else self.head)[...]
        return _project(hidden.astype(head.dtype), head, jnp.float32)


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _random_matrix(
    key: PRNGKeyArray, index: int, shape: tuple[int, int], dtype: DTypeLike
) -> Float[Array, "outputs inputs"]:
    bound = (3 / shape[1]) ** 0.5  # A variance of 1 / inputs.
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound).astype(dtype)
