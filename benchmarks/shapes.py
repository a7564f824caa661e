"""Model shapes that run with random weights, here and in the peers."""

from functools import cache
from typing import Any

from benchmarks.byte_tokenizer import byte_tokenizer
from intentkv_jax.chat import Chat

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
SMALL = QWEN3_8B | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 4096}
SHAPES = {"qwen3-8b": QWEN3_8B, "qwen2.5-14b": QWEN25_14B, "small": SMALL}
QWEN3_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@cache
def shape_chat(shape: str) -> Chat:
    return Chat(byte_tokenizer(SHAPES[shape]["vocab_size"] - 512))
