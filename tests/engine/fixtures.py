import uuid
from functools import cache

import pytest

from intentkv_jax import Engine
from intentkv_jax.cache.manager import KVCacheManager
from intentkv_jax.policies.paper import Paper
from intentkv_jax.policies.registry import POLICIES
from tests.engine.support import SMALL, Seeded, dense, head_of
from tests.families import write_family
from tests.tiny import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the folder of a family's tiny model, which is written once."""
    return cache(lambda kind: write_family(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def hybrid(family):
    return family("qwen3_5_text")


@pytest.fixture
def start(tiny):
    """Starts engines on the tiny model, and closes them afterwards."""
    engines = []

    def start(model=tiny, **settings):
        engines.append(
            Engine.from_pretrained(
                model, **(SMALL | {"policy": "paper-rule", "budget": 64, "dtype": "float32"} | settings)
            )
        )
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture(scope="session")
def engine(tiny):
    with Engine.from_pretrained(tiny, policy="paper-rule", budget=64, dtype="float32", **SMALL) as engine:
        yield engine


@pytest.fixture(params=[*(name for name in POLICIES if name != "full"), Seeded()], ids=str)
def policy(request, tiny):
    return Paper(head_of(tiny, "paper", noise=0.1)) if request.param == "paper" else request.param


@pytest.fixture
def salt():
    """Keeps a test's use of the shared engine's prefix cache apart from the others'."""
    return uuid.uuid4().hex


@pytest.fixture
def pruned(monkeypatch):
    """Collects the dense slot map after each eviction, by the position of its prune point."""
    maps, prune = {}, KVCacheManager.prune

    def watch(self, request, scores):
        count = prune(self, request, scores)
        maps[request.allocation.position] = dense(request.allocation.slots)
        return count

    monkeypatch.setattr(KVCacheManager, "prune", watch)
    return maps
