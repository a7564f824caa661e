"""Compiles each program once for each of its few shapes, and counts that."""

import os
import time
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from intentkv_jax.api.stats import Stats
from intentkv_jax.utils.folders import cache_folder
from pallas_kernels import Backend

GPU_OPTIONS = {
    # cuBLAS is as fast at these shapes, and needs no minutes of autotuning.
    "xla_gpu_enable_triton_gemm": False,
    # The first counts the donated pool three times, then recomputes values to save memory that is not short.
    # The second saves no launches here, and its search for tilings can take many minutes over a deep model.
    "xla_disable_hlo_passes": "rematerialization,triton-softmax-rewriter",
}


def compiler_options(backend: Backend) -> dict[str, Any]:
    return GPU_OPTIONS if backend.platform == "gpu" else {}


def enable_compile_cache() -> None:
    """Keep compiled programs on disk, in JAX's own cache folder if the user has set one."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Programs:
    """A key is a program's name, or that with its size and variant. Looking a program up compiles it if need be.

    Programs are compiled ahead of time, so that a call with another shape fails instead of compiling.
    """

    def __init__(self, stats: Stats, backend: Backend, sharding: jax.sharding.Sharding | None = None) -> None:
        """`sharding` names the device for programs that do not say where their arguments lie."""
        self._stats, self._sharding = stats, sharding
        self._sources: dict[Hashable, tuple[Any, Any]] = {}
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        self._options = compiler_options(backend)

    def define(self, key: Hashable, jitted: jax.stages.Wrapped, *like: Any) -> None:
        """`like` are arguments of the right shapes."""
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding), like)
        self._sources[key] = jitted, shapes

    def trace(self, key: Hashable) -> jax.stages.Traced:
        function, shapes = self._sources[key]
        return function.trace(*shapes)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._sources)

    def __getitem__(self, key: Hashable) -> jax.stages.Compiled:
        if key not in self._compiled:
            self.compile([key])
        return self._compiled[key]

    def largest(self) -> list[Hashable]:
        """The last program defined under each name. Sizes and variants are defined from the cheapest up."""
        return list({key[0] if isinstance(key, tuple) else key: key for key in self}.values())

    def compile(self, keys: Iterable[Hashable] | None = None) -> None:
        """Compile these programs, or all. XLA works on one while Python lowers the next."""
        started = time.perf_counter()
        missing = [key for key in (self if keys is None else keys) if key not in self._compiled]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            jobs = {key: threads.submit(self.trace(key).lower().compile, self._options) for key in missing}
            self._compiled.update({key: job.result() for key, job in jobs.items()})
        self._stats.compilations += len(missing)
        self._stats.compile_seconds += time.perf_counter() - started
