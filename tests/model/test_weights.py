import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model import read_config
from intentkv_jax.model.weights import tensor_sources
from tests.model.oracle import assert_same_weights, edit_json, load, logits, reference_logits
from tests.tiny import write_shards, write_tiny_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen3-4B-Instruct-2507", "Qwen2.5-14B-Instruct"])
def test_every_qwen_tensor_maps(data, name):
    index = json.loads((data / "qwen" / name / "model.safetensors.index.json").read_text())
    sources = tensor_sources(read_config(data / "qwen" / name), index["weight_map"])
    tensors = [item for parts in sources.values() for item in parts.items()]
    assert sorted(name for name, _ in tensors) == sorted(index["weight_map"])
    size = sum(2 * math.prod(shape) for _, shape in tensors)
    assert size == pytest.approx(index["metadata"]["total_size"], rel=1e-4)  # The 4B index is 0.008% over.


@pytest.mark.parametrize("stored_as", [[EMBEDDING], [EMBEDDING, HEAD], [HEAD]], ids="+".join)
def test_a_tied_matrix_loads_under_either_name(tmp_path, stored_as):
    folder = write_tiny_model(tmp_path, tie_word_embeddings=True)
    expected = reference_logits(folder)
    matrix = load_file(folder / "model.safetensors")[EMBEDDING]
    edit_tensors(folder, {EMBEDDING: None} | dict.fromkeys(stored_as, matrix))
    np.testing.assert_allclose(logits(load(folder)), expected, atol=1e-4)


def test_a_tied_config_with_a_different_head_is_refused(tmp_path):
    edit_json(write_tiny_model(tmp_path) / "config.json", tie_word_embeddings=True)
    with pytest.raises(ModelError, match=r"lm_head\.weight differs"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({HEAD: None}, r"lack lm_head\.weight.*tie_word_embeddings"),
        ({KEYS: None}, f"lack {KEYS}"),
        ({KEYS: np.zeros((64, 32), np.float32)}, rf"{KEYS}.*\(64, 32\).*\(32, 64\)"),
        ({KEYS: np.zeros((32, 64), np.int8)}, f"{KEYS}.*I8"),
        ({"model.layers.0.self_attn.q_proj.bias": np.zeros(64, np.float32)}, r"q_proj\.bias.*no place"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, cause):
    edit_tensors(write_tiny_model(tmp_path), changes)
    with pytest.raises(ModelError, match=cause):
        load(tmp_path)


def test_shards_and_stored_frequencies_change_nothing(tmp_path):
    expected = load(write_tiny_model(tmp_path))
    edit_tensors(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})
    write_shards(tmp_path)
    assert_same_weights(load(tmp_path), expected)


@pytest.mark.parametrize("kept_bytes", [None, 0, 20, -1])
def test_a_missing_or_cut_shard_is_named(tmp_path, kept_bytes):
    shard = write_shards(write_tiny_model(tmp_path))[1]
    if kept_bytes is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept_bytes])
    with pytest.raises(ModelError, match=shard.name):
        load(tmp_path)


def test_other_weight_formats_and_dtypes_are_refused(tmp_path):
    with pytest.raises(ModelError, match="int8"):
        load(write_tiny_model(tmp_path), "int8")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="Only safetensors"):
        load(tmp_path)
