"""The host's work for each step of `research` at full scale, with a stand-in for the device that answers at once.

It has Qwen3-8B's heads and a pool of 6.7 million pages. Launching programs and copying their arguments are left out.
"""

import asyncio
import json
from functools import cache
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import research
from benchmarks.random_qwen import random_engine
from benchmarks.shapes import QWEN3_8B, SHAPES
from benchmarks.workloads import RESEARCH
from intentkv_jax.cache.limits import Limits
from intentkv_jax.device import sizing
from intentkv_jax.device.paged_cache import PagedCache
from intentkv_jax.device.programs import Programs
from pallas_kernels import Backend

NARROW = QWEN3_8B | {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 1024}
LIMITS = Limits(
    placement=np.arange(288)[None],
    page_size=16,
    page_bytes=8192,
    pool_pages=int(RESEARCH.pool_bytes // 8192),
    max_model_len=RESEARCH.context,
    max_sequences=128,
    step_sizes=sizing.ACCELERATOR_STEPS,
    mixed_step=256,
)


@cache
def stand_in(programs: Programs, key: Any) -> Any:
    """A program that returns random arrays of the right shapes, the same each time."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, PagedCache):
            return leaf
        return jnp.asarray(np.random.default_rng(0).uniform(256, 512, leaf.shape), leaf.dtype)

    result = jax.tree.map(fill, programs.trace(key).out_info, is_leaf=lambda node: isinstance(node, PagedCache))
    return lambda *_: result


def main() -> None:
    with (
        patch.dict(SHAPES, narrow=NARROW),
        patch.object(sizing, "choose_limits", lambda *_: LIMITS),
        patch.object(Backend, "choose", lambda _: Backend(platform="gpu")),
        patch.object(PagedCache, "zeros", lambda shapes, _: shapes),
        patch.object(Programs, "__getitem__", lambda programs, key: stand_in(programs, key)),
        random_engine("narrow", "intentkv") as engine,
    ):
        asyncio.run(research.measure(engine, RESEARCH, 4096, seconds=3, short=True))  # This traces the programs.
        for budget in (8192, 2048):
            result = asyncio.run(research.measure(engine, RESEARCH, budget, seconds=8, short=True))
            print(json.dumps({name: result[name] for name in ("budget", "sessions", "step_ms")}), flush=True)


if __name__ == "__main__":
    main()
