import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from benchmarks.random_weights import random_decoder
from intentkv_jax.model import ModelConfig, read_config
from intentkv_jax.model.rope import rotate
from tests.tiny import tiny_config

YARN = {"factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 512}


def config_with(**fields):
    return ModelConfig.from_dict(tiny_config(**fields))


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        (None, 4096),
        ({"rope_type": "linear", "factor": 3.0}, 12288),
        ({"rope_type": "llama3", **LLAMA3}, 4096),
        ({"rope_type": "yarn", **YARN}, 16384),
        ({"rope_type": "yarn", "factor": 2.0}, 8192),
        ({"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 1024}, 4096),
        ({"rope_type": "yarn", **YARN, "beta_fast": 16, "beta_slow": 2, "truncate": False}, 16384),
        ({"rope_type": "yarn", **YARN, "attention_factor": 1.5}, 16384),
        ({"rope_type": "yarn", **YARN, "mscale": 1.0, "mscale_all_dim": 0.5}, 16384),
    ],
)
def test_frequencies_equal_transformers(scaling, context):
    fields = tiny_config("llama", head_dim=128, rope_theta=1e6, rope_scaling=scaling)
    config = ModelConfig.from_dict(fields)
    reference = LlamaRotaryEmbedding(LlamaConfig(**fields))
    np.testing.assert_allclose(config.rope.frequencies(128), reference.inv_freq.numpy(), rtol=5e-7)
    assert config.rope.amplitude == pytest.approx(reference.attention_scaling)
    assert config.context_length == context


def test_yarn_is_the_same_under_every_spelling():
    expected = ModelConfig.from_dict(tiny_config(), yarn_factor=4)
    assert expected.context_length == 16384
    assert config_with(rope_scaling={"type": "yarn", **YARN}) == expected
    assert config_with(rope_scaling={"rope_type": "yarn", **YARN}) == expected
    assert config_with(rope_parameters={"rope_type": "yarn", **YARN}) == expected


@pytest.mark.parametrize("yarn_factor", [None, 2])
@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 5e5},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {
            "rope_theta": None,
            "rope_parameters": {"rope_theta": 5e5},
            "rope_scaling": {"type": "yarn", **YARN},
        },
    ],
)
def test_the_checkpoints_own_base_is_used(fields, yarn_factor):
    assert ModelConfig.from_dict(tiny_config(**fields), yarn_factor=yarn_factor).rope.theta == 5e5


def test_an_override_replaces_the_checkpoints_scaling_and_does_not_compound_it():
    fields = tiny_config(rope_scaling={"type": "yarn", **YARN}, max_position_embeddings=16384)
    assert ModelConfig.from_dict(fields, yarn_factor=2).context_length == 8192
    assert ModelConfig.from_dict(fields, yarn_factor=2, yarn_original_length=1000).context_length == 2000


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen2.5-14B-Instruct"])
def test_a_factor_of_four_gives_qwens_documented_context(data, name):
    config = read_config(data / "qwen" / name, yarn_factor=4)
    assert (config.rope.original_length, config.context_length) == (32_768, 131_072)


def test_a_bfloat16_model_rotates_by_float32_angles():
    def first_keys(positions):
        _, rotation = decoder.embed(jnp.zeros_like(positions), positions)
        return rotate(jnp.ones((len(positions), 1, decoder.config.head_dim), jnp.bfloat16), rotation)

    decoder = random_decoder(config_with(), jnp.bfloat16, 0)
    positions = np.array([0, 4000, 4001, 32_767, 131_071])
    keys = jax.jit(first_keys)(positions)
    pairs = np.asarray(keys[..., :8], np.float64) + 1j * np.asarray(keys[..., 8:], np.float64)
    angles = positions[:, None, None] * 10_000.0 ** -(np.arange(8) / 8)
    np.testing.assert_allclose(pairs, pairs[0] * np.exp(1j * angles), rtol=0.01)
