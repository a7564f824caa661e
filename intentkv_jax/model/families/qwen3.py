"""Dense Qwen3: queries and keys are normalised."""

from intentkv_jax.model.families.common import Family, attention, mlp, norm
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import Block


def block(fields: Fields, layer: int) -> Block:
    return Block(norm(fields), attention(fields, qk_norm=norm(fields)), mlp(fields))


FAMILY = Family(("Qwen3ForCausalLM",), block, {"head_dim": 128})
