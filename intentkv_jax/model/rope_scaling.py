"""Reads a config's rotary embedding, and the context that it covers."""

import math

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.fields import Fields
from intentkv_jax.model.rope import Llama3Rope, Rope, YarnRope

SCALINGS = ("default", "linear", "llama3", "yarn")

# Qwen3's configs say 40,960 positions, but the context that Qwen's YaRN recipe stretches is 32,768.
QWEN3_STATED_LENGTH, QWEN3_NATIVE_LENGTH = 40_960, 32_768


def rope_fields(fields: Fields) -> Fields:
    """Versions of transformers put these fields in three places."""
    return Fields(fields, fields.section("rope_parameters"), fields.section("rope_scaling"))


def read_rope(fields: Fields, yarn_factor: float | None, yarn_original_length: int | None) -> tuple[Rope, int]:
    scaling, everywhere = fields.section("rope_scaling") or fields.section("rope_parameters"), rope_fields(fields)
    if (kind := scaling.get("rope_type", scaling.get("type", "default"))) not in SCALINGS:
        raise ModelError(f"RoPE scaling {kind!r} is not supported. These are: {', '.join(SCALINGS)}.")
    if (theta := everywhere.number("rope_theta")) <= 1:
        raise ModelError(f"rope_theta must be above 1, not {theta}.")
    stated_length = fields.count("max_position_embeddings")
    original_length = everywhere.count("original_max_position_embeddings", stated_length)

    if yarn_factor is not None:
        if kind not in ("default", "yarn"):
            raise ModelError(f"yarn_factor would replace the {kind} RoPE scaling that this model was trained with.")
        override = Fields({"yarn_factor": yarn_factor, "yarn_original_length": yarn_original_length})
        if fields["model_type"].startswith("qwen3") and original_length == QWEN3_STATED_LENGTH:
            original_length = QWEN3_NATIVE_LENGTH
        original_length = override.count("yarn_original_length", original_length)
        return _yarn(Fields(), theta, override.number("yarn_factor"), original_length)
    if yarn_original_length is not None:
        raise ModelError("yarn_original_length needs yarn_factor.")

    match kind:
        case "linear":
            factor = scaling.number("factor")
            return Rope(theta=theta, factor=factor), int(original_length * factor)
        case "llama3":
            return _llama3(scaling, theta, original_length), stated_length
        case "yarn":
            return _yarn(scaling, theta, scaling.number("factor", stated_length / original_length), original_length)
    return Rope(theta=theta), stated_length


def _yarn(scaling: Fields, theta: float, factor: float, original_length: int) -> tuple[Rope, int]:
    if factor < 1:
        raise ModelError(f"YaRN's factor must be at least 1, not {factor}.")
    slope = 0.1 * math.log(factor)
    amplitude = 1 + slope
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        amplitude = (1 + slope * scaling.number("mscale")) / (1 + slope * scaling.number("mscale_all_dim"))
    rope = YarnRope(
        theta=theta,
        factor=factor,
        amplitude=scaling.number("attention_factor", amplitude),
        original_length=original_length,
        beta_fast=scaling.number("beta_fast", 32),
        beta_slow=scaling.number("beta_slow", 1),
        truncate=bool(scaling.get("truncate", True)),
    )
    return rope, int(original_length * factor)


def _llama3(scaling: Fields, theta: float, original_length: int) -> Rope:
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if low >= high:
        raise ModelError(f"high_freq_factor ({high}) must be above low_freq_factor ({low}).")
    return Llama3Rope(
        theta=theta,
        factor=scaling.number("factor"),
        original_length=original_length,
        low_freq_factor=low,
        high_freq_factor=high,
    )
