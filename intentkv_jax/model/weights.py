"""Reads Hugging Face safetensors into the decoder's own weights, one at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError, safe_open

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.decoder import weight_shapes
from intentkv_jax.model.folder import SINGLE_SHARD, shard_names

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOP_LEVEL = {"embedding": EMBEDDING, "head": HEAD, "norm.weight": "model.norm.weight"}
LAYER_MODULES = {
    "attention_norm": ("input_layernorm",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "q_norm": ("self_attn.q_norm",),
    "k_norm": ("self_attn.k_norm",),
    "output": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
FLOAT_TYPES = ("BF16", "F16", "F32")

type Sources = dict[str, dict[str, tuple[int, ...]]]
type Shards = dict[str, Any]
"""The open file that holds each tensor."""


def tensor_sources(config: ModelConfig) -> Sources:
    """For each weight of the decoder, the names and shapes of the tensors that are joined to make it."""
    q_rows, kv_rows = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    fused_rows = {"qkv": (q_rows, kv_rows, kv_rows), "gate_up": (config.intermediate_size,) * 2}
    sources: Sources = {}
    for name, shape in weight_shapes(config).items():
        if name in TOP_LEVEL:
            sources[name] = {TOP_LEVEL[name]: shape}
            continue
        _, layer, module, leaf = name.split(".")
        sources[name] = {
            f"model.layers.{layer}.{part}.{leaf}": (rows, *shape[1:])
            for part, rows in zip(LAYER_MODULES[module], fused_rows.get(module, shape[:1]), strict=True)
        }
    return sources


def read_safetensors(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    """Each weight in its stored dtype. Every name and shape is checked before the first is read."""
    with ExitStack() as stack:
        shards = _open_shards(folder, stack)
        if config.tied_embeddings:
            _drop_tied_copy(shards, folder)
        sources = tensor_sources(config)
        if config.tied_embeddings and HEAD in shards:
            sources["embedding"] = {HEAD: sources["embedding"][EMBEDDING]}
        _check(shards, sources, folder)
        for name, parts in sources.items():
            tensors = [shards[part].get_tensor(part) for part in parts]
            yield name, tensors[0] if len(tensors) == 1 else np.concatenate(tensors)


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
    return {name: shard for name, shard in shards.items() if not name.endswith(".rotary_emb.inv_freq")}


def _drop_tied_copy(shards: Shards, folder: Path) -> None:
    """A tied checkpoint may store its one matrix under either name, or under both."""
    if EMBEDDING not in shards or HEAD not in shards:
        return
    head, embedding = shards.pop(HEAD).get_tensor(HEAD), shards[EMBEDDING].get_tensor(EMBEDDING)
    if not np.array_equal(head, embedding):
        raise ModelError(
            f"The config in {folder} ties the embeddings, but {HEAD} differs from {EMBEDDING}. "
            "Set tie_word_embeddings to false to use both."
        )


def _check(shards: Shards, sources: Sources, folder: Path) -> None:
    expected = {name: shape for parts in sources.values() for name, shape in parts.items()}
    if missing := [name for name in expected if name not in shards]:
        hint = " The config does not set tie_word_embeddings, so it needs a head." if missing == [HEAD] else ""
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
