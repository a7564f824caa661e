"""The device's copy bandwidth and matrix-product rate, and from them the most that any engine can do on `research`."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import QWEN3_8B
from benchmarks.workloads import INPUT, OUTPUT, POOL_BYTES, SYSTEM, TURNS, mean_rows
from intentkv_jax.device.programs import compiler_options
from intentkv_jax.model import ModelConfig
from pallas_kernels import Backend

BUDGETS = (None, 16384, 8192, 4096, 2048)


def seconds(function: Callable[..., Any], *args: Any, repeats: int = 20) -> float:
    """The median of five timings."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(repeats):
            result = function(*args)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / repeats)
    return float(np.median(times[1:]))


def copy_bandwidth() -> float:
    """Bytes read and written per second. On a CPU it would time the first touch of new memory instead."""
    block = jax.random.normal(jax.random.key(0), (2**15, 2**15), jnp.bfloat16)
    return 2 * block.nbytes / seconds(jnp.copy, block)


def _layer_weights(config: ModelConfig) -> int:
    return sum(math.prod(one.shape) for name, one in config.weights.items() if name.startswith("layers."))


def prefill_flops(config: ModelConfig, tokens: float, keys: float) -> float:
    """For tokens that each attend to `keys` rows on average."""
    return tokens * (
        2 * _layer_weights(config) + 4 * keys * config.attention_layers * config.num_heads * config.head_dim
    )


def limit(config: ModelConfig, budget: float, bandwidth: float, flops: float) -> float:
    """Turns per second for a perfect 16-bit engine that hides all arithmetic behind reads, or the reverse.

    The shared system prompt costs nothing to store or read.
    """
    row_bytes = 4 * config.attention_layers * config.num_kv_heads * config.head_dim
    weight_bytes = 2 * (_layer_weights(config) + config.vocab_size * config.hidden_size)
    reading = OUTPUT * (weight_bytes + POOL_BYTES) / bandwidth * mean_rows(budget) * row_bytes / POOL_BYTES
    # An input is computed before its prune point, so it sees the previous turn whole.
    unpruned = sum(min(budget, turn * (INPUT + OUTPUT)) + INPUT + OUTPUT for turn in range(TURNS - 1)) / TURNS
    arithmetic = prefill_flops(config, INPUT, SYSTEM + unpruned + INPUT / 2) + prefill_flops(config, OUTPUT, 0)
    return 1 / max(reading, arithmetic / flops)


def main() -> None:
    config, key = ModelConfig.from_dict(QWEN3_8B), jax.random.key(0)
    bandwidth = copy_bandwidth() / 1e12
    w = jax.random.normal(key, (24576, 4096), jnp.bfloat16)
    x = w[:4096]
    product = jax.jit(lambda x, w: x @ w.T, compiler_options=compiler_options(Backend.choose()))
    # Long enough for the chip to reach its power limit, as it does under an engine.
    flops = 2 * len(x) * w.size / seconds(product, x, w, repeats=300) / 1e12
    print(json.dumps({"device": jax.devices()[0].device_kind, "tb_per_second": bandwidth, "tflop_per_second": flops}))
    for budget in BUDGETS:
        most = limit(config, budget or math.inf, bandwidth * 1e12, flops * 1e12)
        print(json.dumps({"budget": budget, "turns_per_second": most}))


if __name__ == "__main__":
    main()
