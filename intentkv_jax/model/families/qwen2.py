"""Qwen2 and Qwen2.5: queries, keys and values have a bias."""

from intentkv_jax.model.families.common import Family, attention, mlp, norm
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return Block(norm(fields), attention(fields, qkv_bias=True, output_bias=False), mlp(fields))


FAMILY = Family(("Qwen2ForCausalLM",), block)
