"""transformers, with SDPA attention, in bfloat16 on a GPU and float32 on the CPU.

Run as a script, it times the middle turn of `research` with `generate` at its best: as many sessions as fit the
pool, in one batch with no padding, and their history already in the cache.
"""

import argparse
import copy
import json
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, GenerationConfig

from benchmarks.replay import YARN_CONTEXT, Generate
from benchmarks.shapes import SHAPES
from benchmarks.workloads import INPUT, OUTPUT, RESEARCH, SYSTEM, Script, shared_length
from intentkv_jax.chat import Chat

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def load(model: str | None, shape: str | None) -> Any:
    if not shape:
        return AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE).eval()
    config = AutoConfig.for_model(**SHAPES[shape] | {"max_position_embeddings": YARN_CONTEXT})
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()


def _generate(model: Any, prompts: torch.Tensor, cache: DynamicCache, length: int) -> list[list[int]]:
    options = {"do_sample": False, "max_new_tokens": length, "min_new_tokens": length, "pad_token_id": 0}
    output = model.generate(prompts, attention_mask=torch.ones_like(prompts), past_key_values=cache, **options)
    return output[:, prompts.shape[1] :].tolist()


@contextmanager
def cached_generate(args: argparse.Namespace, _: Chat, scripts: Sequence[Script]) -> Iterator[Generate]:
    """A session keeps its cache across turns, and starts from a copy of the prefix that all share."""
    model, caches, lock = load(args.model, args.shape), {}, threading.Lock()
    shared = shared_length(scripts)
    system = DynamicCache()

    @torch.no_grad()
    def generate(index: int, prompt: np.ndarray, length: int) -> list[int]:
        tokens = torch.tensor(prompt[None], dtype=torch.long, device=DEVICE)
        with lock:
            if shared and not caches:
                model(tokens[:, :shared], past_key_values=system, logits_to_keep=1)
            if index not in caches:
                caches[index] = copy.deepcopy(system)
            return _generate(model, tokens, caches[index], length)[0]

    yield generate


@contextmanager
def continuous_batching(args: argparse.Namespace, _: Chat, __: Sequence[Script]) -> Iterator[Generate]:
    """With its defaults, which include prefix caching, and CUDA graphs where it finds them useful."""
    model, waiting = load(args.model, args.shape), dict[str, Future]()
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    with model.continuous_batching_context_manager(greedy, block=False) as manager:

        def hand_out() -> None:
            while manager.is_running():
                if (result := manager.get_result(timeout=0.1)) and result.is_finished():
                    waiting.pop(result.request_id).set_result(result.generated_tokens)
            for future in list(waiting.values()):
                future.set_exception(RuntimeError("transformers has stopped."))

        def generate(index: int, prompt: np.ndarray, length: int) -> list[int]:
            name = f"{index}-{len(prompt)}"
            future = waiting[name] = Future()
            manager.add_request(prompt.tolist(), name, max_new_tokens=length)
            return future.result()

        threading.Thread(target=hand_out, daemon=True).start()
        yield generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--kv-memory", type=float, default=RESEARCH.pool_bytes, help="bytes")
    args = parser.parse_args()
    model = load(None, args.shape)
    config, history = model.config, SYSTEM + int(RESEARCH.mean_history(math.inf))
    row_bytes = 2 * DTYPE.itemsize * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    sessions = int(args.kv_memory / row_bytes / (SYSTEM + RESEARCH.mean_rows(math.inf)))
    prompts = torch.randint(config.vocab_size, (sessions, history + INPUT), device=DEVICE)
    _generate(model, prompts[:, :64], DynamicCache(), 2)
    cache, rows = DynamicCache(), (2, sessions, config.num_key_value_heads, history, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(rows, dtype=DTYPE, device=DEVICE), layer)
    start = time.perf_counter()
    _generate(model, prompts, cache, OUTPUT)
    rate = sessions / (time.perf_counter() - start)
    print(json.dumps({"runner": "transformers", "sessions": sessions, "turns_per_second": rate}))


if __name__ == "__main__":
    main()
