"""Llama, and the models that share its layout, such as SmolLM2."""

from intentkv_jax.model.families.common import Family, attention, mlp, norm
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return Block(norm(fields), attention(fields), mlp(fields, fields.flag("mlp_bias")))


# The first Llama configs predate rope_theta.
FAMILY = Family(("LlamaForCausalLM",), block, {"rope_theta": 10_000})
