"""The gated delta rule of one layer: decoding as a share of the device's copy bandwidth, and prefill in tokens/s."""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from benchmarks.ceilings import copy_bandwidth, seconds
from benchmarks.shapes import SHAPES
from intentkv_jax.device.programs import compiler_options
from pallas_kernels import Backend, Pool
from pallas_kernels.delta_rule import StateSegments, delta_rule_path, gated_delta_rule, state_pages
from pallas_kernels.delta_rule.reference import Tokens

HYBRIDS = [name for name, fields in SHAPES.items() if "linear_num_key_heads" in fields]
DIM, PAGE, MAX_SEQUENCES = 128, (2, 16, 256), 128
ROUNDS = 8
"""A kernel's program runs this many layers, each on its own states, so that neither a cache nor its start counts."""


def rounds(pool: Pool, layers: list[tuple[Tokens, Array]], start: Array, length: Array, backend: Backend) -> tuple:
    outputs = []
    for tokens, pages in layers:
        out, pool = gated_delta_rule(*tokens, pool, StateSegments(start, length, pages), backend)
        outputs.append(out)
    return pool, outputs


@dataclass(frozen=True)
class Step:
    """Sequences of these lengths, padded to a power of two as the engine pads them."""

    shape: str
    lengths: tuple[int, ...]
    dtype: str
    backend: Backend

    @property
    def heads(self) -> tuple[int, int]:
        """Of the keys, and of the values."""
        return SHAPES[self.shape]["linear_num_key_heads"], SHAPES[self.shape]["linear_num_value_heads"]

    @property
    def page(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *PAGE), self.dtype)

    @property
    def path(self) -> str:
        return delta_rule_path(self.heads[1], DIM, DIM, self.page, self.backend)

    def arguments(self) -> tuple[jax.ShapeDtypeStruct, Any]:
        """The pool's shape, and the other arguments of `rounds`."""
        (key_heads, heads), rng, live = self.heads, np.random.default_rng(0), len(self.lengths)
        size = 1 << (sum(self.lengths) - 1).bit_length()
        length = np.pad(self.lengths, (0, max(min(size, MAX_SEQUENCES) - live, 0)))
        # The XLA path's loops take far longer than a program's start, and long to compile.
        count, per_state = 1 if self.path == "xla" else ROUNDS, state_pages(heads, DIM, DIM, self.page)
        pages = rng.permutation(count * live * per_state).reshape(count, live, per_state)
        q, k, v = (rng.standard_normal((size, n, DIM), np.float32) for n in (key_heads, key_heads, heads))
        decay, beta = rng.random((2, size, heads), np.float32)
        tokens = Tokens._make([*(x.astype(self.dtype) for x in (q, k, v)), -0.1 * decay, beta])
        layers = [(tokens, np.resize(own, (len(length), per_state))) for own in pages]
        pool = jax.ShapeDtypeStruct((pages.size, *PAGE), self.dtype)
        return pool, jax.device_put((layers, length.cumsum() - length, length))

    def prepare(self) -> tuple[jax.stages.Compiled, jax.ShapeDtypeStruct, Any]:
        pool, arguments = self.arguments()
        lowered = jax.jit(partial(rounds, backend=self.backend), donate_argnums=0).lower(pool, *arguments)
        return lowered.compile(compiler_options(self.backend)), pool, arguments


def layer_seconds(run: jax.stages.Compiled, shape: jax.ShapeDtypeStruct, arguments: Any, repeats: int) -> float:
    # The first runs, which are not timed, fill the states.
    pool = jnp.zeros_like(shape)

    def step() -> list[Array]:
        nonlocal pool
        pool, outputs = run(pool, *arguments)
        return outputs

    return seconds(step, repeats=repeats) / len(arguments[0])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.delta_rule", description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=HYBRIDS, default=HYBRIDS[:1])
    parser.add_argument("--decode", nargs="*", type=int, default=[34, 128], help="sequences in a step")
    parser.add_argument("--prefill", nargs="*", type=int, default=[2048], help="tokens of one sequence")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--kernels", choices=["auto", "xla"], default="auto")
    args = parser.parse_args(argv)
    backend = Backend.choose(args.kernels)
    on_cpu = backend.platform == "cpu"
    bandwidth = None if on_cpu else copy_bandwidth()
    steps = [
        Step(shape, lengths, args.dtype, backend)
        for shape in args.shape
        for lengths in [(1,) * n for n in args.decode] + [(n,) for n in args.prefill]
    ]
    with ThreadPoolExecutor() as threads:
        programs = list(threads.map(Step.prepare, steps))
    for step, program in zip(steps, programs, strict=True):
        took, count = layer_seconds(*program, repeats=1 if on_cpu else 10), len(step.lengths)
        row = {"case": step.shape, "sequences": count, "tokens": sum(step.lengths), "path": step.path, "us": took * 1e6}
        if max(step.lengths) > 1:
            row["tokens_per_second"] = sum(step.lengths) / took
        else:
            # Each float32 state is read once and written once.
            rate = 2 * count * step.heads[1] * DIM * DIM * 4 / took
            row |= {"tb_per_second": rate / 1e12, "share_of_copy_bandwidth": bandwidth and rate / bandwidth}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
