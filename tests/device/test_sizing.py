"""An accelerator's pool, sized here from the CPU's programs."""

from functools import partial

import pytest

from intentkv_jax import Settings, SettingsError
from intentkv_jax.api.stats import Stats
from intentkv_jax.device import sizing
from intentkv_jax.device.executor import Executor
from intentkv_jax.policies.full import Full
from pallas_kernels import Backend
from tests.model.oracle import load

FREE = 2**25


@pytest.fixture
def size(tiny, monkeypatch):
    monkeypatch.setattr(sizing, "SLACK_BYTES", 0)
    monkeypatch.setattr(sizing, "POOL_STEP_BYTES", 2**12)
    decoder = load(tiny)
    build = partial(Executor, decoder, 256, Full(), backend=Backend(), stats=Stats())

    def size(platform, **settings):
        settings = Settings(**{"max_step_tokens": 16, "max_sequences": 16, "max_model_len": 4096} | settings)
        return build(sizing.choose_limits(settings, decoder, Backend(platform=platform), FREE, build))

    return size


def test_the_pool_leaves_what_the_compiled_programs_need(size):
    small, large = size("gpu"), size("gpu", max_step_tokens=512)
    assert large.limits.pool_pages < small.limits.pool_pages
    pool = large.limits.pool_pages * large.limits.page_bytes
    needed = large.programs["forward", 512].memory_analysis().temp_size_in_bytes
    assert FREE / 2 < pool + needed <= FREE
    with pytest.raises(SettingsError, match="are free"):
        size("gpu", max_step_tokens=512, kv_memory=FREE - needed // 2)


def test_a_tpu_pays_for_heads_padded_to_its_lanes(size):
    executor = size("tpu")
    pages, _, rows, dim = executor.runner.cache.pool.shape
    assert dim == 16
    assert FREE / 2 < pages * 2 * rows * 128 * 4 <= FREE
