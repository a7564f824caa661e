"""The text model of dense Qwen3.5 and its successors: a hybrid."""

from intentkv_jax.model.families.common import HYBRID_DEFAULTS, HYBRID_LAYERS, Family, hybrid_block, mlp
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return hybrid_block(fields, layer, mlp(fields), interleaved=False)


FAMILY = Family(("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"), block, HYBRID_DEFAULTS, HYBRID_LAYERS)
