import uuid
from functools import cache

import numpy as np
import pytest

from intentkv_jax import Engine
from intentkv_jax.cache.manager import KVCacheManager
from intentkv_jax.cache.updates import RowMove
from intentkv_jax.policies.paper import Paper
from intentkv_jax.policies.registry import POLICIES
from tests.engine.support import SMALL, Seeded, dense, head_of, heads_of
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
    """Collects the dense slot map after each eviction, by the position of its prune point.

    For a policy that sorts, it collects which rows each head holds instead, by following the moves on the host.
    """
    maps, moved, prune = {}, {}, KVCacheManager.prune

    def watch(self, request, scores, sorting, wanted):
        count, slots, size = (
            prune(self, request, scores, sorting, wanted),
            request.allocation.slots,
            self._limits.page_size,
        )
        if count and sorting:
            move = next(copy for copy in reversed(self._updates.copies) if isinstance(copy, RowMove))
            written = (move.logical[..., None] * size + np.arange(size)).reshape(len(move.order), -1)
            rows = np.take_along_axis(written, move.order.astype(int), axis=1).reshape(-1, size)
            moved.update({(id(self), page): own for page, own in zip(move.targets.flat, rows, strict=True)})
        held = dense(slots)
        if slots.sorted_end:
            held = np.repeat(held != 0, size, axis=1)
            held[:, len(slots.lead) * size : slots.sorted_end * size] = False
            for head, logical, page in zip(heads_of(slots), slots.logical, slots.physical, strict=True):
                if logical < slots.sorted_end:
                    held[head, moved[id(self), page]] = True
        maps[request.allocation.position] = held
        return count

    monkeypatch.setattr(KVCacheManager, "prune", watch)
    return maps
