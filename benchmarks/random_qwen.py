"""An engine of Qwen3-8B's shape with random weights, and sessions of random tokens for it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from intentkv_jax import Engine, Settings
from intentkv_jax.chat import Chat
from intentkv_jax.device.sizing import choose_dtype, claim_gpu_memory
from intentkv_jax.heads.head import Head, initial_params
from intentkv_jax.model import Decoder, ModelConfig
from intentkv_jax.policies import Candidates, Policy, Scores
from intentkv_jax.policies.intentkv import IntentKV
from intentkv_jax.synthetic import byte_tokenizer

QWEN3_8B = {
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
SMALL = QWEN3_8B | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 4096}
SHAPES = {"qwen3-8b": QWEN3_8B, "small": SMALL}
QWEN3_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@dataclass(frozen=True)
class Uneven(IntentKV):
    """Pays for the default policy, then gives heads the very uneven lengths that random weights would not.

    Every head keeps the newest quarter of the budget, and a log-normal share of the rest.
    """

    name = "uneven"

    @classmethod
    def create(cls, shape: str) -> "Uneven":
        return cls(Head("intentkv", shape, "", initial_params("intentkv", _model(shape)[0].config)))

    def score(self, candidates: Candidates) -> Scores:
        share = jnp.asarray(np.random.default_rng(0).lognormal(size=candidates.heads))
        newness = candidates.logical - candidates.history_end + candidates.place.budget // 4
        return newness / share[candidates.head, None] + 1e-6 * jnp.minimum(super().score(candidates), 0)


@cache
def _model(shape: str) -> tuple[Decoder, Chat]:
    claim_gpu_memory()
    config = ModelConfig.from_dict(SHAPES[shape], yarn_factor=4)
    return Decoder.random(config, choose_dtype("auto")), Chat(byte_tokenizer(config.vocab_size - 512))


def random_engine(shape: str, policy: str | Policy, **settings: Any) -> Engine:
    own = None if isinstance(policy, str) else policy
    settings |= {} if own else {"policy": policy}
    return Engine(
        *_model(shape),
        Settings(**settings),
        name=f"{shape} (random weights)",
        generation_config=QWEN3_SAMPLING,
        policy=own,
    )


class Transcript:
    """A ChatML session of random tokens. Every length counts the message's own markers."""

    def __init__(self, engine: Engine, system: int, seed: int) -> None:
        self._engine = engine
        self._rng = np.random.default_rng(0)
        self.tokens = self._message("<|im_start|>system\n", system, "<|im_end|>\n")
        self._rng = np.random.default_rng([1, seed])
        self._opening = "<|im_start|>user\n"

    def ask(self, length: int) -> np.ndarray:
        """Add an input, and return the prompt. The first is a user's message, and the rest are tool results."""
        self.extend(self._message(self._opening, length, "<|im_end|>\n<|im_start|>assistant\n"))
        self._opening = "<|im_end|>\n<|im_start|>user\n<tool_response>\n"
        return self.tokens

    def extend(self, tokens: Any) -> None:
        self.tokens = np.concatenate([self.tokens, tokens])

    def words(self, length: int) -> np.ndarray:
        return self._rng.integers(256, self._engine.config.vocab_size - 512, length)

    def _message(self, opening: str, length: int, closing: str) -> np.ndarray:
        first, last = self._engine.encode(opening), self._engine.encode(closing)
        return np.concatenate([first, self.words(length - len(first) - len(last)), last])
