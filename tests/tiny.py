"""Tiny random models in Hugging Face's layout.

The tensor names and shapes are spelled out here, apart from the loader's, so that each checks the other.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.byte_tokenizer import byte_tokenizer

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM"}
DEFAULTS = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_size": 64,
    "intermediate_size": 96,
    "vocab_size": 272,  # The tokenizer has 265 ids. Qwen pads its vocabulary too.
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "float32",
}


def tiny_config(kind="qwen3", **overrides):
    return {"architectures": [ARCHITECTURES[kind]], "model_type": kind, **DEFAULTS, **overrides}


def write_tiny_model(folder, kind="qwen3", *, seed=0, **config_overrides):
    """Write a model, with its tokenizer, to `folder`. The overrides are fields of config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    config = tiny_config(kind, **{"eos_token_id": tokenizer.eos_token_id, **config_overrides})
    generation = {"eos_token_id": [tokenizer.eos_token_id, tokenizer.pad_token_id], "temperature": 0}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    save_file(tiny_tensors(config, seed), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_shards(folder, count=3):
    """Split the folder's weights over several files, so that even a fused matrix's parts lie apart."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = [folder / f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    weight_map = {}
    for index, shard in enumerate(shards):
        names = sorted(tensors)[index::count]
        save_file({name: tensors[name] for name in names}, shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, shard.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return shards


def tiny_tensors(config, seed):
    rng = np.random.default_rng(seed)
    kind, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    dim = config["head_dim"]
    q_width, kv_width = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    output_bias = kind != "qwen2" and config.get("attention_bias")
    qkv_bias = kind == "qwen2" or output_bias
    mlp_bias = kind == "llama" and config.get("mlp_bias")
    tensors = {}

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        tensors[f"{name}.weight"] = rng.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.2, outputs)

    def norm(name, width, gain=1.0):
        tensors[f"{name}.weight"] = gain * rng.uniform(0.7, 1.3, width)

    # Larger queries make attention pick out a few rows, so that losing or moving a row changes the logits.
    sharpness = 2.5
    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        linear(f"{layer}.self_attn.q_proj", q_width, hidden, qkv_bias, gain=sharpness)
        linear(f"{layer}.self_attn.k_proj", kv_width, hidden, qkv_bias)
        linear(f"{layer}.self_attn.v_proj", kv_width, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, q_width, output_bias)
        if kind == "qwen3":
            norm(f"{layer}.self_attn.q_norm", dim, gain=sharpness)
            norm(f"{layer}.self_attn.k_norm", dim)
        norm(f"{layer}.post_attention_layernorm", hidden)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
