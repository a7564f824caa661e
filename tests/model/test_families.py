"""Each family's checkpoints, in each layout."""

import math
import re
import shutil

import pytest

from intentkv_jax import ModelError
from intentkv_jax.model import convert, read_config, read_generation_config
from intentkv_jax.model.weights import tensor_sources
from tests.families import as_on_the_hub
from tests.model.oracle import assert_same_weights, edit_json, load


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_hubs_layout_and_its_conversion_load_as_the_one_that_transformers_saves(family, tmp_path, kind):
    hub = as_on_the_hub(shutil.copytree(family(kind), tmp_path / "hub"))
    assert read_config(hub) == read_config(family(kind))
    want = load(family(kind), "bfloat16")
    assert_same_weights(load(hub, "bfloat16"), want)
    assert_same_weights(load(convert(hub, tmp_path / "converted", "bfloat16"), "bfloat16"), want)
    assert want.layers[0].params["a_log"].dtype == "float32"


@pytest.mark.parametrize(
    ("name", "billions"), [("Qwen3-30B-A3B", 30.5), ("Qwen3.5-27B", 26.9), ("Qwen3.5-35B-A3B", 34.7)]
)
def test_real_configs_have_the_size_that_their_names_state(data, name, billions):
    weights = read_config(data / "qwen" / name).weights.values()
    assert sum(math.prod(weight.shape) for weight in weights) / 1e9 == pytest.approx(billions, abs=0.05)


def test_every_published_tensor_of_a_hybrid_maps(data):
    folder, published = data / "qwen" / "Qwen3.5-35B-A3B", set()
    for line in re.findall(r"^(?:lm_head|model\.language_model)\S+$", (folder / "tensor-names.txt").read_text(), re.M):
        before, choices, after = re.fullmatch(r"([^{]*)(?:{(.*)})?(.*)", line).groups("")
        published |= {before + choice + after for choice in choices.split(",")}
    sources = tensor_sources(
        read_config(folder), {name.replace(".N.", f".{i}.") for name in published for i in range(40)}
    )
    assert {re.sub(r"\.\d+\.", ".N.", name) for parts in sources.values() for name in parts} == published
    assert read_generation_config(folder)["eos_token_id"] == [248044]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"layer_types": ["linear_attention"] * 4}, "no full_attention"),
        ({"layer_types": ["full_attention"]}, "1 entries"),
        ({"linear_num_key_heads": 3}, "3 key heads"),
        ({"num_experts_per_tok": 9}, "only 8 experts"),
    ],
)
def test_a_hybrid_that_cannot_run_is_refused_by_name(family, tmp_path, fields, cause):
    edit_json(shutil.copy(family("qwen3_5_moe_text") / "config.json", tmp_path / "config.json"), **fields)
    with pytest.raises(ModelError, match=cause):
        read_config(tmp_path)
