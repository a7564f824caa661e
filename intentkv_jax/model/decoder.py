"""A model's weights on their devices, and its two ends. The caller runs the layers, and supplies their history."""

import hashlib
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jaxtyping import Array, Float, Float32, Int

from intentkv_jax.model.config import EMBEDDING, LM_HEAD, ModelConfig
from intentkv_jax.model.mesh import DEVICES, all_reduce, own_index
from intentkv_jax.model.parts import Block, Context, Hidden
from intentkv_jax.model.parts.base import project
from intentkv_jax.model.rope import Rotation
from intentkv_jax.model.shards import fetch, place, weight_spec
from intentkv_jax.model.split import TensorSplit

FINGERPRINT_ROWS = 16


class Layer(struct.PyTreeNode):
    """A block with its weights."""

    block: Block = struct.field(pytree_node=False)
    params: dict[str, Any]

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return self.block(self.params, x, context)


class Decoder(struct.PyTreeNode):
    """A pytree of weights. A pass is `embed`, each layer, then `finish`.

    Layers are kept apart, because a scan over stacked weights copies each layer's weights out on every step.
    On several devices `embed` and the layers run within `split.on_each`, and `logits` outside it.
    """

    split: TensorSplit = struct.field(pytree_node=False)
    embedding: Any
    layers: tuple[Layer, ...]
    norm: dict[str, Any]
    lm_head: Any
    """None if it is the embedding."""

    @classmethod
    def from_weights(cls, split: TensorSplit, weights: Mapping[str, Any]) -> Self:
        """`weights` holds the arrays that `ModelConfig.weights` lists, placed for `split`."""
        tree = traverse_util.unflatten_dict(dict(weights), sep=".")
        layers = tuple(Layer(block, tree["layers"][str(index)]) for index, block in enumerate(split.config.blocks))
        return cls(split, tree[EMBEDDING], layers, tree["norm"], tree.get(LM_HEAD))

    @property
    def config(self) -> ModelConfig:
        return self.split.config

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def names(self) -> Self:
        """The same tree, with each weight's name in its place."""
        names = self.from_weights(self.split, {name: name for name in self.config.weights})
        return names.replace(layers=names.layers[: len(self.layers)])

    @property
    def specs(self) -> Self:
        return jax.tree.map(partial(weight_spec, self.split), self.names)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart, but not dtypes or RoPE scalings: it hashes the signs of a few rows of each matrix."""
        digest = hashlib.sha256(f"{self.config.num_heads} {self.config.num_kv_heads}".encode())
        for name, weight in zip(jax.tree.leaves(self.names), jax.tree.leaves(self), strict=True):
            if weight.ndim == 2:
                rows = fetch(self.split, name, weight, FINGERPRINT_ROWS)
                digest.update(repr(weight.shape).encode() + np.signbit(rows).tobytes())
        return digest.hexdigest()[:32]

    def with_heads_as(self, split: TensorSplit) -> Self:
        """The same model, with its KV heads dealt to the same devices in another order. This one is used up."""

        def move(name: str, weight: Array) -> Array:
            if not ((cut := self.config.weights[name].cut) and cut.by_kv_head):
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
            x = all_reduce(self.embedding.at[own_index(tokens, self.embedding, DEVICES)].get(mode="fill", fill_value=0))
        return x, self.config.rope.rotation(positions, self.config.rotary_dim)

    def finish(self, x: Hidden) -> Hidden:
        return self.config.blocks[-1].norm(self.norm, x)

    def logits(self, hidden: Float[Array, "tokens hidden"]) -> Float32[Array, "tokens vocab"]:
        lm_head = self.embedding if self.lm_head is None else self.lm_head
        return project(hidden.astype(lm_head.dtype), lm_head, jnp.float32)
