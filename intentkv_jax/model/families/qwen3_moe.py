"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B and Qwen3-Coder."""

from intentkv_jax.model.families.common import Family, attention, experts_or_mlp, norm
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return Block(norm(fields), attention(fields, qk_norm=norm(fields)), experts_or_mlp(fields, layer, shared=False))


FAMILY = Family(("Qwen3MoeForCausalLM",), block)
