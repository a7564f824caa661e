"""The attention kernel on one layer of Qwen3-8B with very uneven heads."""

import json

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.ceilings import seconds
from pallas_kernels import Backend, Segments, paged_attention, plan_attention

KV_HEADS, GROUP, DIM, PAGE, SEATS, WIDTH, POOL_PAGES = 8, 4, 128, 16, 128, 4096, 600_000
# name: (step size, decoding sequences, prefill tokens, history rows)
CASES = {
    "decode": (64, 34, 0, 7520),
    "prefill": (2048, 0, 2048, 7520),
    "mixed, budget 8192": (256, 34, 222, 7520),
    "mixed, budget 2048": (512, 73, 439, 1950),
}


def segments(tokens: int, decoding: int, prefill: int, history: int) -> Segments:
    """A quarter of the history in every head, and a log-normal share of the rest."""
    rng = np.random.default_rng(0)
    length = np.zeros(min(tokens, SEATS), int)
    length[: decoding + 1] = [*[1] * decoding, prefill]
    share = rng.lognormal(size=(len(length), KV_HEADS))
    rows = np.minimum(3850 + history * (0.25 + 0.75 * share / share.mean(axis=1, keepdims=True)), 60_000).astype(int)
    pages = (rows + length[:, None]) // PAGE + 1
    return Segments(np.cumsum(length) - length, length, (np.cumsum(pages).reshape(pages.shape) - pages), rows)


def main() -> None:
    backend = Backend.choose()
    pool = jax.random.normal(jax.random.key(0), (POOL_PAGES, 2, PAGE, DIM), jnp.bfloat16)
    table = jnp.asarray(np.resize(np.random.default_rng(0).permutation(POOL_PAGES), SEATS * KV_HEADS * WIDTH))
    for name, (tokens, decoding, prefill, history) in CASES.items():
        batch = segments(tokens, decoding, prefill, history)
        works = jax.jit(plan_attention, static_argnums=(1, 2, 4))(batch, tokens, GROUP, pool, backend)
        q = jax.random.normal(jax.random.key(1), (tokens, KV_HEADS * GROUP, DIM), jnp.bfloat16)
        took = seconds(paged_attention, q, pool, table, works, backend)
        read = batch.rows_before[batch.length > 0].sum() * DIM * 4
        flops = (batch.length[:, None] * (batch.rows_before + batch.length[:, None] / 2)).sum() * GROUP * DIM * 4
        figures = {
            "us": took * 1e6,
            "tb_per_second": read / took / 1e12,
            "tflop_per_second": flops / took / 1e12,
        }
        print(json.dumps({"case": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
