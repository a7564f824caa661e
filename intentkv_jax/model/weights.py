"""Reads Hugging Face safetensors into the decoder's own weights, one at a time."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError, safe_open

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.config import EMBEDDING, ModelConfig
from intentkv_jax.model.folder import SINGLE_SHARD, is_skipped, shard_names
from intentkv_jax.model.parts.weight import Tensors

PREFIXES = ("model.language_model.", "model.")
"""The first is that of a checkpoint that also holds a vision tower."""
LM_HEAD_TENSOR = "lm_head.weight"
FLOAT_TYPES = ("BF16", "F16", "F32")

type Sources = dict[str, Tensors]
type Shards = dict[str, Any]
"""The open file that holds each tensor."""


def tensor_sources(config: ModelConfig, stored: Collection[str]) -> Sources:
    """For each weight of the decoder, the tensors that are joined to make it, in the layout of the `stored` names."""
    prefix = PREFIXES[not any(name.startswith(PREFIXES[0]) for name in stored)]
    sources: Sources = {}
    for name, weight in config.weights.items():
        where = prefix + "".join(re.findall(r"^layers\.\d+\.", name))
        layout = next((one for one in weight.layouts if where + next(iter(one)) in stored), weight.layouts[0])
        sources[name] = {tensor if tensor == LM_HEAD_TENSOR else where + tensor: layout[tensor] for tensor in layout}
    return sources


def read_safetensors(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    """Each weight in its stored dtype. Every name and shape is checked before the first is read."""
    with ExitStack() as stack:
        shards = _open_shards(folder, stack)
        sources = tensor_sources(config, shards)
        if config.tied_embeddings and LM_HEAD_TENSOR in shards:
            # A tied checkpoint may store its one matrix under either name, or under both.
            ((embedding, shape),) = sources[EMBEDDING].items()
            if embedding in shards:
                _drop_tied_copy(shards, embedding, folder)
            else:
                sources[EMBEDDING] = {LM_HEAD_TENSOR: shape}
        _check(shards, sources, folder)
        for name, parts in sources.items():
            tensors = [shards[part].get_tensor(part) for part in parts]
            yield (
                name,
                (tensors[0] if len(tensors) == 1 else np.concatenate(tensors)).reshape(config.weights[name].shape),
            )


def _open_shards(folder: Path, stack: ExitStack) -> Shards:
    shards: Shards = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.is_file():
            hint = " Only safetensors weights can be read." if name == SINGLE_SHARD else ""
            raise ModelError(f"{folder} has no {name}.{hint}")
        try:
            # Plain reads: a memory map would count the whole checkpoint as this process's memory.
            shard = stack.enter_context(safe_open(path, framework="numpy", backend="pread"))
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is cut short or damaged: {error}.") from error
        shards |= dict.fromkeys(shard.keys(), shard)
    # Old Llama checkpoints store RoPE's frequencies, which the config already decides.
    return {name: shard for name, shard in shards.items() if not (is_skipped(name) or name.endswith(".inv_freq"))}


def _drop_tied_copy(shards: Shards, embedding: str, folder: Path) -> None:
    copy = shards.pop(LM_HEAD_TENSOR).get_tensor(LM_HEAD_TENSOR)
    if not np.array_equal(copy, shards[embedding].get_tensor(embedding)):
        raise ModelError(
            f"The config in {folder} ties the embeddings, but {LM_HEAD_TENSOR} differs from {embedding}. "
            "Set tie_word_embeddings to false to use both."
        )


def _check(shards: Shards, sources: Sources, folder: Path) -> None:
    expected = {name: shape for parts in sources.values() for name, shape in parts.items()}
    if missing := [name for name in expected if name not in shards]:
        hint = " The config does not set tie_word_embeddings." if missing == [LM_HEAD_TENSOR] else ""
        raise ModelError(f"The weights in {folder} lack {_some(missing)}.{hint}")
    if unused := [name for name in shards if name not in expected]:
        raise ModelError(f"The weights in {folder} hold {_some(unused)}, which the config has no place for.")
    for name, shape in expected.items():
        header = shards[name].get_slice(name)
        if (dtype := header.get_dtype()) not in FLOAT_TYPES:
            raise ModelError(f"{name} in {folder} is {dtype}. Only {', '.join(FLOAT_TYPES)} can be read.")
        if (found := tuple(header.get_shape())) != shape:
            raise ModelError(f"{name} in {folder} has shape {found}, but the config implies {shape}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
