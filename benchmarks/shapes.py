"""Model shapes that run with random weights, here and in the peers."""

from functools import cache
from typing import Any

from benchmarks.byte_tokenizer import byte_tokenizer
from intentkv_jax.chat import Chat
from intentkv_jax.model import ModelConfig

QWEN3_8B: dict[str, Any] = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
QWEN25_14B = QWEN3_8B | {"model_type": "qwen2", "num_hidden_layers": 48, "num_attention_heads": 40}
QWEN25_14B |= {"hidden_size": 5120, "intermediate_size": 13824, "vocab_size": 152064, "max_position_embeddings": 32768}
QWEN3_32B = QWEN3_8B | {"num_hidden_layers": 64, "num_attention_heads": 64}
QWEN3_32B |= {"hidden_size": 5120, "intermediate_size": 25600}
QWEN3_30B_A3B = QWEN3_8B | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN3_30B_A3B |= {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_30B_A3B |= {"norm_topk_prob": True}
QWEN35_27B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "tie_word_embeddings": False,
}
QWEN35_35B_A3B = QWEN35_27B | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048}
QWEN35_35B_A3B |= {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}
QWEN35_35B_A3B |= {"num_experts": 256, "num_experts_per_tok": 8}
QWEN35_35B_A3B |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
SMALL = QWEN3_8B | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 4096}
SHAPES = {
    "qwen3-8b": QWEN3_8B,
    "qwen2.5-14b": QWEN25_14B,
    "qwen3-32b": QWEN3_32B,
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "qwen3.5-27b": QWEN35_27B,
    "qwen3.5-35b-a3b": QWEN35_35B_A3B,
    "small": SMALL,
}
QWEN3_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def shape_config(shape: str) -> ModelConfig:
    """With YaRN, where the model's own context is too short for the workloads."""
    fields = SHAPES[shape]
    return ModelConfig.from_dict(fields, yarn_factor=4 if fields["max_position_embeddings"] < 2**17 else None)


@cache
def shape_chat(shape: str) -> Chat:
    return Chat(byte_tokenizer(SHAPES[shape]["vocab_size"] - 512))
