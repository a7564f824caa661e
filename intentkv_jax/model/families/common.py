"""What a family is, and the parts that several read from the same fields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from intentkv_jax.model.fields import Fields
from intentkv_jax.model.parts import MLP, Attention, Block, GatedDeltaNet, MixtureOfExperts, Part, RMSNorm


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    block: Callable[[Fields, int], Block]
    """Builds the layer of this index."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where a config is silent."""
    layer_types: tuple[str, ...] = ("full_attention",)


def norm(fields: Fields, zero_centred: bool = False) -> RMSNorm:
    return RMSNorm(fields.number("rms_norm_eps", 1e-6), zero_centred)


def attention(fields: Fields, **particulars: Any) -> Attention:
    heads, bias = fields.count("num_attention_heads"), fields.flag("attention_bias")
    return Attention(
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_dim=fields.count("head_dim", fields.count("hidden_size") // heads),
        **dict[str, Any](qkv_bias=bias, output_bias=bias) | particulars,
    )


def mlp(fields: Fields, bias: bool = False) -> MLP:
    return MLP(fields.count("intermediate_size"), bias)


def experts(fields: Fields, renormalise: bool, shared: bool) -> MixtureOfExperts:
    return MixtureOfExperts(
        experts=fields.count("num_experts", fields.get("num_local_experts")),
        per_token=fields.count("num_experts_per_tok"),
        width=fields.count("moe_intermediate_size"),
        renormalise=renormalise,
        shared=MLP(fields.count("shared_expert_intermediate_size")) if shared else None,
    )


def experts_or_mlp(fields: Fields, layer: int, shared: bool) -> Part:
    """For the families whose configs may leave some layers dense."""
    dense = layer in fields.entries("mlp_only_layers") or (layer + 1) % fields.count("decoder_sparse_step", 1)
    if dense or fields.get("num_experts", fields.get("num_local_experts")) == 0:
        return mlp(fields)
    return experts(fields, fields.flag("norm_topk_prob"), shared)


HYBRID_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
HYBRID_LAYERS = ("full_attention", "linear_attention")


def hybrid_block(fields: Fields, layer: int, feed_forward: Part, interleaved: bool) -> Block:
    """Gated DeltaNet, with gated attention in every few layers."""
    centred, attends = norm(fields, zero_centred=True), (layer + 1) % fields.count("full_attention_interval", 4) == 0
    if fields.of_layer("layer_types", layer, HYBRID_LAYERS[not attends]) == "full_attention":
        return Block(centred, attention(fields, qk_norm=centred, gated=True), feed_forward)
    delta_net = GatedDeltaNet(
        key_heads=fields.count("linear_num_key_heads"),
        value_heads=fields.count("linear_num_value_heads"),
        key_dim=fields.count("linear_key_head_dim"),
        value_dim=fields.count("linear_value_head_dim"),
        convolution_width=fields.count("linear_conv_kernel_dim"),
        norm=norm(fields),
        interleaved=interleaved,
    )
    return Block(centred, delta_net, feed_forward)
