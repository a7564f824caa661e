"""What the engine's tests share: sessions, a policy with very uneven heads, and a look at the slot maps."""

from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np

from intentkv_jax.model import read_config
from intentkv_jax.policies import Policy
from intentkv_jax.policies.retention_head import RetentionHead, initial_params

SMALL = {"max_step_tokens": 32, "max_sequences": 4, "max_model_len": 2048, "kv_memory": 2**23}
"""Few shapes, and the same ones in most tests, so that they share compiled programs."""


@dataclass(frozen=True)
class Seeded(Policy):
    """Random scores with a large random offset for each head: some heads keep all, and others nothing."""

    name = "seeded"
    seed: int = 0

    def score(self, candidates):
        first, second = jax.random.split(jax.random.key(self.seed))
        heads = candidates.heads
        noise = jax.random.uniform(first, (heads, candidates.max_columns))
        offset = jax.random.permutation(second, heads) * 0.4
        head = candidates.head[:, None]
        return noise[head, candidates.logical] + offset[head]


def head_of(tiny, policy, noise=0.0):
    rng, params = np.random.default_rng(0), initial_params(policy, read_config(tiny))
    params = jax.tree.map(lambda leaf: np.float32(leaf + noise * rng.normal(size=leaf.shape)), params)
    return RetentionHead(policy, "tiny", "", jax.device_put(params))


def text(rng, length):
    return "".join(rng.choice(list("abcdefghij klmnop"), length))


def session(turns, seed=0, system="You answer briefly, and you never guess."):
    """Messages that end in a user's turn."""
    rng = np.random.default_rng(seed)
    messages = [{"role": "system", "content": system}] if system else []
    for _ in range(turns):
        messages.append({"role": "user", "content": text(rng, rng.integers(20, 90))})
        messages.append({"role": "assistant", "content": text(rng, rng.integers(5, 40))})
    return messages[:-1]


def prompts_of(messages):
    """The history before each assistant turn, and the whole."""
    return [messages[:at] for at, message in enumerate(messages) if message["role"] == "assistant"] + [messages]


def inside(engine, look):
    """Run `look(core)` between two steps."""
    return engine._worker.call(look)


def assert_same_reply(first, second, atol=2e-4):
    assert first.token_ids == second.token_ids
    got, want = ([entry.logprob for entry in reply.logprobs] for reply in (first, second))
    np.testing.assert_allclose(got, want, atol=atol)


def assert_pages_add_up(scheduler):
    """Every page is free or held, never both, lies on its head's device, and is counted once for each holder."""
    allocator, cache = scheduler.sessions.allocator, scheduler.sessions.cache
    limits = scheduler._limits
    stride = limits.pool_pages // limits.devices + 1
    arrays = [array for holder in (*scheduler.running.values(), *cache.snapshots()) for array in holder.slots.arrays]
    assert allocator._holders == Counter(map(id, arrays))
    distinct = {id(array): array for array in arrays}.values()
    counts = np.bincount(np.concatenate([np.zeros(0, int), *distinct]), minlength=limits.devices * stride)
    np.testing.assert_array_equal(allocator._sharers, np.maximum(counts - 1, 0))
    held = counts > 0
    for seat in scheduler.running.values():
        for device, pages in enumerate(seat.slots.dense()[limits.placement]):
            assert (pages[pages != 0] // stride == device).all()
    assert not held[::stride].any()
    held[::stride] = True
    np.testing.assert_array_equal(np.sort(allocator.free_pages()), np.flatnonzero(~held))
