"""The text model of Qwen3.5's mixtures of experts and their successors: a hybrid."""

from intentkv_jax.model.families.common import HYBRID_DEFAULTS, HYBRID_LAYERS, Family, experts, hybrid_block
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return hybrid_block(fields, layer, experts(fields, renormalise=True, shared=True), interleaved=False)


FAMILY = Family(("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"), block, HYBRID_DEFAULTS, HYBRID_LAYERS)
