"""A tiny random model of each family with experts, recurrent layers or layers without RoPE, built by transformers."""

import json
import re

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import DEFAULTS, write_tiny_model

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 16}
HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": True, "pad_token_id": None, "bos_token_id": None},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_next": HYBRID | SHARED,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED,
}


def write_family(folder, kind, **overrides):
    """In the layout that transformers saves. No norm, gate or decay keeps its neutral first value."""
    generation = (write_tiny_model(folder) / "generation_config.json").read_text()
    fields = {**DEFAULTS, **FAMILIES[kind], "eos_token_id": json.loads(generation)["eos_token_id"][0], **overrides}
    model, rng = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **fields)), np.random.default_rng(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            values = rng.normal(0, (2 if re.search("embed|q_proj|lm_head|gate[.]", name) else 1), weight.shape)
            values /= weight.shape[-1] ** 0.5
        elif name.endswith("A_log"):
            values = rng.uniform(-6, 0, weight.shape)  # Some heads remember for hundreds of tokens.
        else:
            values = weight.detach().numpy() + rng.uniform(-0.3, 0.3, weight.shape) + ("q_norm" in name)
        weight.data = torch.tensor(values, dtype=torch.float32)
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    return folder


def as_on_the_hub(folder):
    """Qwen3.5 as it is published: beside a vision tower and a draft layer, with its experts fused."""
    text = json.loads((folder / "config.json").read_text())
    architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    outer = {"architectures": [architecture], "model_type": text["model_type"].removesuffix("_text")}
    outer |= {"tie_word_embeddings": text.pop("tie_word_embeddings"), "text_config": text, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(outer))
    tensors = load_file(folder / "model.safetensors")
    for experts in {name.partition(".0.down_proj")[0] for name in tensors if ".experts.0.down_proj" in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{index}.{part}_proj.weight") for index in range(text["num_experts"])])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    tensors = {re.sub(r"^model[.](language_model[.])?", "model.language_model.", k): v for k, v in tensors.items()}
    tensors |= dict.fromkeys(("model.visual.pos_embed.weight", "mtp.fc.weight"), np.ones((2, 3), np.float32))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
