"""The small files of a model's folder."""

from pathlib import Path
from typing import Any

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.fields import Fields
from intentkv_jax.utils.json_files import read_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_SHARD = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
SKIPPED_PREFIXES = ("model.visual.", "mtp.")
"""A vision tower and a draft layer, which the text model does not use."""


def read_config(
    folder: str | Path, *, yarn_factor: float | None = None, yarn_original_length: int | None = None
) -> ModelConfig:
    fields = read_json(Path(folder) / CONFIG)
    return ModelConfig.from_dict(fields, yarn_factor=yarn_factor, yarn_original_length=yarn_original_length)


def read_generation_config(folder: str | Path) -> dict[str, Any]:
    """The model's sampling defaults. `eos_token_id` is always a list: this file's, or else config.json's."""
    path = Path(folder) / GENERATION_CONFIG
    generation = read_json(path) if path.exists() else {}
    eos = generation.get("eos_token_id")
    if eos in (None, []):
        config = Fields(read_json(Path(folder) / CONFIG))
        eos = Fields(config.section("text_config"), config).get("eos_token_id")
    ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise ModelError(f"eos_token_id in {folder} must be a token id or a list of them, not {eos!r}.")
    return generation | {"eos_token_id": ids}


def is_skipped(tensor_name: str) -> bool:
    return tensor_name.startswith(SKIPPED_PREFIXES)


def shard_names(folder: Path) -> list[str]:
    """The safetensors files that hold a tensor that is not skipped. As in transformers, a single file wins."""
    index = folder / SHARD_INDEX
    if (folder / SINGLE_SHARD).is_file() or not index.is_file():
        return [SINGLE_SHARD]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} must name files in its own folder, not {name!r}.")
    return sorted({shard for tensor, shard in weight_map.items() if not is_skipped(tensor)})
