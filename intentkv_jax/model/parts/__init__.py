"""What families build their layers from. A part is a frozen description: it lists its weights, and applies them."""

from intentkv_jax.model.parts.attention import Attention
from intentkv_jax.model.parts.base import Context, Hidden, Part, Queries, Rows
from intentkv_jax.model.parts.block import Block
from intentkv_jax.model.parts.delta_net import GatedDeltaNet
from intentkv_jax.model.parts.mlp import MLP
from intentkv_jax.model.parts.moe import MixtureOfExperts
from intentkv_jax.model.parts.norm import RMSNorm
from intentkv_jax.model.parts.weight import Cut, Weight

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Context",
    "Cut",
    "GatedDeltaNet",
    "Hidden",
    "MixtureOfExperts",
    "Part",
    "Queries",
    "RMSNorm",
    "Rows",
    "Weight",
]
