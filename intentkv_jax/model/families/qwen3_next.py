"""Qwen3-Next: a hybrid with experts."""

from intentkv_jax.model.families.common import HYBRID_DEFAULTS, HYBRID_LAYERS, Family, experts_or_mlp, hybrid_block
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return hybrid_block(fields, layer, experts_or_mlp(fields, layer, shared=True), interleaved=True)


FAMILY = Family(("Qwen3NextForCausalLM",), block, HYBRID_DEFAULTS | {"norm_topk_prob": True}, HYBRID_LAYERS)
