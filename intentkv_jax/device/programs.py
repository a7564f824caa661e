"""Compiles each program once for each of its few shapes, and counts that."""

import os
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from intentkv_jax.folders import cache_folder
from intentkv_jax.stats import Stats


def enable_compile_cache() -> None:
    """Keep compiled programs on disk, in JAX's own cache folder if the user has set one."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


class Programs:
    """Programs are compiled ahead of time, so that a call with another shape fails instead of compiling."""

    def __init__(self, stats: Stats, platform: str) -> None:
        self._stats = stats
        self._lowerings: dict[Hashable, Callable[[], Any]] = {}
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._options = {}
        if platform == "gpu":
            # cuBLAS is as fast at these shapes, and needs no minutes of autotuning.
            self._options = {"xla_gpu_enable_triton_gemm": False}

    def define(
        self, key: Hashable, function: Callable[..., Any], *like: Any, donate: int | None = None
    ) -> None:
        """`like` are arguments of the right shapes: arrays or `jax.ShapeDtypeStruct`s."""
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
        self._lowerings[key] = lambda: jax.jit(function, donate_argnums=donate).trace(*shapes)

    def traced(self, key: Hashable) -> Any:
        return self._lowerings[key]()

    def __getitem__(self, key: Hashable) -> Callable[..., Any]:
        if key not in self._compiled:
            self.compile([key])
        return self._compiled[key]

    def compile(self, keys: Iterable[Hashable] | None = None) -> None:
        """Compile these programs, or all. XLA works on one while Python lowers the next."""
        started = time.perf_counter()
        missing = [key for key in (self._lowerings if keys is None else keys) if key not in self._compiled]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            jobs = {key: threads.submit(self.traced(key).lower().compile, self._options) for key in missing}
            self._compiled.update({key: job.result() for key, job in jobs.items()})
        self._stats.compilations += len(missing)
        self._stats.compile_seconds += time.perf_counter() - started
