"""SmolLM3: Llama's layout, with no RoPE in some layers."""

from intentkv_jax.model.families.common import Family, attention, mlp, norm
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    # In spite of its name, the list has 1 where a layer has RoPE.
    rotary = fields.of_layer("no_rope_layers", layer, (layer + 1) % fields.count("no_rope_layer_interval", 4))
    return Block(norm(fields), attention(fields, rotary=bool(rotary)), mlp(fields, fields.flag("mlp_bias")))


FAMILY = Family(("SmolLM3ForCausalLM",), block, {"tie_word_embeddings": True, "rope_theta": 2_000_000})
