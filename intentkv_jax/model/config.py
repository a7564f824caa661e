"""A model's shape, read from a Hugging Face config. Whatever the decoder cannot run exactly is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.rope import Llama3Rope, Rope, YarnRope

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
ROPE_SCALINGS = ("default", "linear", "llama3", "yarn")

# Qwen3's configs say 40,960 positions, but the context that Qwen's YaRN recipe stretches is 32,768.
QWEN3_STATED_LENGTH, QWEN3_NATIVE_LENGTH = 40_960, 32_768

type Fields = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    context_length: int
    """The most positions, with any RoPE scaling's extension."""
    rope: Rope
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(f"{self.num_heads} query heads cannot share {self.num_kv_heads} KV heads evenly.")
        if self.head_dim % 2:
            raise ModelError(f"RoPE needs an even head_dim, not {self.head_dim}.")

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @classmethod
    def from_dict(
        cls, hf_config: Fields, *, yarn_factor: float | None = None, yarn_original_length: int | None = None
    ) -> Self:
        """Read the contents of a `config.json`.

        `yarn_factor` replaces the checkpoint's RoPE scaling by YaRN over `yarn_original_length` positions.
        That defaults to the model's native context, so a factor of 4 alone gives Qwen3 the 131,072 positions
        that Qwen documents.
        """
        fields = _without_nulls(hf_config)
        _refuse_unsupported(fields)
        model_type = fields["model_type"]
        hidden_size, num_heads = _count(fields, "hidden_size"), _count(fields, "num_attention_heads")
        rope, context_length = _read_rope(fields, yarn_factor, yarn_original_length)
        attention_bias = model_type != "qwen2" and bool(fields.get("attention_bias"))
        return cls(
            model_type=model_type,
            num_layers=_count(fields, "num_hidden_layers"),
            num_heads=num_heads,
            num_kv_heads=_count(fields, "num_key_value_heads", num_heads),
            head_dim=_count(fields, "head_dim", 128 if model_type == "qwen3" else hidden_size // num_heads),
            hidden_size=hidden_size,
            intermediate_size=_count(fields, "intermediate_size"),
            vocab_size=_count(fields, "vocab_size"),
            context_length=context_length,
            rope=rope,
            norm_eps=_number(fields, "rms_norm_eps", 1e-6),
            qkv_bias=attention_bias or model_type == "qwen2",
            output_bias=attention_bias,
            mlp_bias=model_type == "llama" and bool(fields.get("mlp_bias")),
            qk_norm=model_type == "qwen3",
            tied_embeddings=bool(fields.get("tie_word_embeddings")),
        )


def _refuse_unsupported(fields: Fields) -> None:
    model_type = fields.get("model_type")
    expected = ARCHITECTURES.get(str(model_type))
    architectures = _names(fields, "architectures")
    if expected is None or (architectures and expected not in architectures):
        name = f"{', '.join(architectures) or 'The architecture'} (model_type {model_type!r})"
        if any(fields.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
            name += ", a mixture of experts,"
        raise ModelError(f"{name} is not supported. These are: {', '.join(ARCHITECTURES.values())}.")
    if quantization := fields.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, Mapping) else quantization
        raise ModelError(f"Quantised weights ({method}) are not supported. Use the unquantised model.")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"The activation {activation!r} is not supported, only 'silu'.")
    layer_types = set(_names(fields, "layer_types"))
    if not layer_types and fields.get("use_sliding_window") and fields.get("sliding_window"):
        full_layers = fields.get("max_window_layers", 28)
        if not isinstance(full_layers, int) or full_layers < _count(fields, "num_hidden_layers"):
            raise ModelError("Sliding-window attention (use_sliding_window) is not supported.")
    if others := layer_types - {"full_attention"}:
        raise ModelError(f"Layers of type {', '.join(sorted(others))} are not supported, only full_attention.")


def _read_rope(fields: Fields, yarn_factor: float | None, yarn_original_length: int | None) -> tuple[Rope, int]:
    """The rotary embedding and the context that it covers."""
    newer, older = _block(fields, "rope_parameters"), _block(fields, "rope_scaling")
    scaling = older or newer
    everywhere = {**fields, **newer, **older}
    # The first Llama configs predate the field. No other base can be guessed.
    theta = _number(everywhere, "rope_theta", 10_000 if fields["model_type"] == "llama" else None)
    if theta <= 1:
        raise ModelError(f"rope_theta must be above 1, not {theta}.")
    if everywhere.get("partial_rotary_factor", 1) != 1:
        raise ModelError("RoPE over part of a head (partial_rotary_factor) is not supported.")
    stated_length = _count(fields, "max_position_embeddings")
    original_length = _count(everywhere, "original_max_position_embeddings", stated_length)

    if yarn_factor is not None:
        override = _without_nulls({"yarn_factor": yarn_factor, "yarn_original_length": yarn_original_length})
        if fields["model_type"] == "qwen3" and original_length == QWEN3_STATED_LENGTH:
            original_length = QWEN3_NATIVE_LENGTH
        original_length = _count(override, "yarn_original_length", original_length)
        return _yarn({}, theta, _number(override, "yarn_factor"), original_length)
    if yarn_original_length is not None:
        raise ModelError("yarn_original_length needs yarn_factor.")

    match kind := scaling.get("rope_type", scaling.get("type", "default")):
        case "default":
            return Rope(theta=theta), stated_length
        case "linear":
            factor = _number(scaling, "factor")
            return Rope(theta=theta, factor=factor), int(original_length * factor)
        case "llama3":
            return _llama3(scaling, theta, original_length), stated_length
        case "yarn":
            factor = _number(scaling, "factor", stated_length / original_length)
            return _yarn(scaling, theta, factor, original_length)
    raise ModelError(f"RoPE scaling {kind!r} is not supported. These are: {', '.join(ROPE_SCALINGS)}.")


def _yarn(scaling: Fields, theta: float, factor: float, original_length: int) -> tuple[Rope, int]:
    if factor < 1:
        raise ModelError(f"YaRN's factor must be at least 1, not {factor}.")
    slope = 0.1 * math.log(factor)
    amplitude = 1 + slope
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        amplitude = (1 + slope * _number(scaling, "mscale")) / (1 + slope * _number(scaling, "mscale_all_dim"))
    rope = YarnRope(
        theta=theta,
        factor=factor,
        amplitude=_number(scaling, "attention_factor", amplitude),
        original_length=original_length,
        beta_fast=_number(scaling, "beta_fast", 32),
        beta_slow=_number(scaling, "beta_slow", 1),
        truncate=bool(scaling.get("truncate", True)),
    )
    return rope, int(original_length * factor)


def _llama3(scaling: Fields, theta: float, original_length: int) -> Rope:
    low, high = _number(scaling, "low_freq_factor"), _number(scaling, "high_freq_factor")
    if low >= high:
        raise ModelError(f"high_freq_factor ({high}) must be above low_freq_factor ({low}).")
    return Llama3Rope(
        theta=theta,
        factor=_number(scaling, "factor"),
        original_length=original_length,
        low_freq_factor=low,
        high_freq_factor=high,
    )


def _without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}


def _block(fields: Fields, key: str) -> Fields:
    if not isinstance(block := fields.get(key, {}), Mapping):
        raise ModelError(f"{key} must be an object, not {block!r}.")
    return _without_nulls(block)


def _names(fields: Fields, key: str) -> list[str]:
    if not isinstance(names := fields.get(key, []), list | tuple):
        raise ModelError(f"{key} must be a list, not {names!r}.")
    return [str(name) for name in names]


def _number(fields: Fields, key: str, default: float | None = None) -> float:
    value = fields.get(key, default)
    if value is None:
        raise ModelError(f"The model's config has no {key}.")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"{key} must be a positive number, not {value!r}.")
    return float(value)


def _count(fields: Fields, key: str, default: int | None = None) -> int:
    if not (value := _number(fields, key, default)).is_integer():
        raise ModelError(f"{key} must be a whole number, not {value!r}.")
    return int(value)
