"""Sorted pages, through the engine."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

from intentkv_jax import RequestError
from intentkv_jax.policies import RowPolicy
from tests.engine.oracle import assert_matches, rows_held
from tests.engine.support import assert_pages_add_up, assert_same_reply, inside, prompts_of, session

ASK = {"max_tokens": 4, "logprobs": 5, "ignore_eos": True}


@dataclass(frozen=True)
class EveryEighth(RowPolicy):
    """Each head wants another eighth of the rows, so every page of neighbours is as good as the next."""

    name = "every-eighth"
    reads_input = True  # So the listing has more pages than the slot map's history.
    worst: float = -20.0

    def score_rows(self, candidates):
        positions = candidates.positions()
        return jnp.where(positions % 8 == candidates.head[:, None, None], positions * 1e-3, self.worst)


def test_the_wanted_rows_stay_and_attention_sees_just_the_rows_that_are_held(start, tiny, pruned):
    engine, messages = start(policy=EveryEighth(-np.inf), budget=240), session(9)
    tokens, reply = engine.encode(messages), engine.generate(messages, **ASK)
    assert_matches(tiny, tokens, reply, pruned)
    held = rows_held(pruned[max(pruned)], max(pruned))
    assert held.shape[1] > 750
    assert all(own[head::8].all() for head, own in enumerate(held))
    assert held.mean() < 0.6
    probe = engine.probe(messages).result()
    np.testing.assert_array_equal(probe.row_holders[: held.shape[1]], held.sum(axis=0))
    assert probe.live_rows == probe.pages_per_head.mean() * 16 - -len(tokens) % 16


def test_cold_equals_warm_and_forks_and_older_snapshots_are_not_disturbed(start):
    engine, prompts = start(policy=EveryEighth(), budget=128), prompts_of(session(8))
    warm = [engine.generate(prompt, **ASK) for prompt in prompts]
    forks = [[*prompts[4], {"role": "assistant", "content": letter * 150}, *session(2, 1)[1:]] for letter in "ab"]
    warm += engine.generate_many(forks, **ASK)
    for index, (prompt, reply) in enumerate(zip(prompts + forks, warm, strict=True)):
        again = engine.generate(prompt, **ASK)
        assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
        assert_same_reply(again, reply)
        assert_same_reply(engine.generate(prompt, cache_salt=str(index), **ASK), reply)
    inside(engine, lambda core: assert_pages_add_up(core.manager))

    tight = start(policy=EveryEighth(), budget=128, kv_memory=warm[-1].usage.peak_kv_bytes + 4 * 2048)
    assert_same_reply(tight.generate(forks[-1], **ASK), warm[-1])


def test_sorting_does_not_hide_a_nan(start):
    with pytest.raises(RequestError, match="policy every-eighth scored a page as NaN"):
        start(policy=EveryEighth(np.nan), budget=128).generate(session(6), max_tokens=1)
