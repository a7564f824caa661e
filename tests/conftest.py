import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from tests import shapes

# Most of the tests' time is the CPU's compiler, and this halves it. Child processes inherit it.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Every call checks its annotations of arrays. The folders left out take users' input, and check it themselves.
SHAPED = ["cache", "calibration", "device", "model", "policies", "scheduling"]
shapes.install(["pallas_kernels", *(f"intentkv_jax.{name}" for name in SHAPED)])

pytest_plugins = ["tests.engine.fixtures"]

DATA = Path(os.environ.get("INTENTKV_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def data():
    """The folder of public traces, Qwen configs and tokenizers, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"no public data at {DATA}: set INTENTKV_DATA")
    return DATA
