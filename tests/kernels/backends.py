"""The back ends that every kernel test runs on: real kernels on their own device, interpreted elsewhere."""

import jax
import pytest

from pallas_kernels import Backend

GPU_RUNS = jax.default_backend() == "gpu" or jax.__version_info__ >= (0, 12, 2)
needs_gpu_kernels = pytest.mark.skipif(
    not GPU_RUNS, reason="the GPU interpreter takes register operands from jax 0.12.2"
)
KERNELS = ["xla", pytest.param("gpu", marks=needs_gpu_kernels), "tpu"]
TARGETS = [Backend("mosaic-gpu", "gpu"), Backend("mosaic-tpu", "tpu")]


def lowered(function, backend, *args):
    """The program text of `function` for the back end's platform, which need not be present."""
    platform = {"gpu": "cuda", "tpu": "tpu"}[backend.platform]
    return function.trace(*args).lower(lowering_platforms=(platform,)).as_text()
