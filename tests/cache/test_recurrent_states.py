"""A hybrid's state cannot be cut back, and yet its sessions hit the cache and get the answers of cold requests."""

import numpy as np
import pytest

from intentkv_jax import Engine, RequestError
from intentkv_jax.policies.paper import Paper
from tests.engine.oracle import assert_matches
from tests.engine.support import (
    SMALL,
    assert_pages_add_up,
    assert_same_reply,
    head_of,
    inside,
    prompts_of,
    session,
    snapshots,
    text,
)

ASK = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True}
HEADER = len("<assistant\n")
COLUMN = 4 * 2048


@pytest.fixture(scope="module")
def engine(hybrid):
    with Engine.from_pretrained(hybrid, policy="paper-rule", budget=64, dtype="float32", **SMALL) as engine:
        yield engine
        inside(engine, lambda core: assert_pages_add_up(core.manager))


@pytest.mark.parametrize("name", ["paper", "snapkv", "h2o", "streaming", "full"])
def test_every_turn_hits_and_equals_masked_attention(start, hybrid, pruned, name):
    policy = Paper(head_of(hybrid, "paper", noise=0.1)) if name == "paper" else name
    engine, known = start(hybrid, policy=policy, max_step_tokens=8), 0
    for prompt in prompts_of(session(4)):
        reply = engine.generate(prompt, **ASK)
        assert reply.usage.cached_tokens >= known
        known = reply.usage.prompt_tokens - HEADER
    assert bool(pruned) == (name != "full")
    assert_matches(hybrid, engine.encode(prompt), reply, pruned)
    assert_same_reply(engine.generate(prompt, cache_salt="cold", **ASK), reply)


def test_a_reply_fed_back_is_reused_whole(engine, salt):
    tokens = engine.encode(session(3))
    ask = engine.encode("<|im_end|>\n<|im_start|>user\nAnd then?<|im_end|>\n<|im_start|>assistant\n")
    first = engine.generate(tokens, cache_salt=salt, **ASK)
    for stop in ({}, {"stop": first.content[-1]}):  # A stop finds the next token already under way.
        first = engine.generate(tokens, cache_salt=f"{salt}{stop}", **ASK, **stop)
        following = np.concatenate([tokens, first.token_ids, ask])
        warm = engine.generate(following, cache_salt=f"{salt}{stop}", **ASK)
        assert warm.usage.cached_tokens >= len(tokens) + len(first.token_ids) - 1
        assert_same_reply(warm, engine.generate(following, cache_salt=f"{salt}{stop}cold", **ASK))


def test_a_cold_session_leaves_few_states_and_resumes_after_its_last_user_message(engine, salt):
    def tool_loop(thought):
        result = {"role": "user", "content": "<tool_response>\nNothing was found there.\n</tool_response>"}
        return session(3) + [{"role": "assistant", "content": f"{thought}I will look."}, result] * 4

    def states():
        return inside(engine, lambda core: sum(one.state is not None for one in snapshots(core.manager)))

    before = states()
    engine.generate(tool_loop("Let me think. "), cache_salt=salt, **ASK)
    assert states() - before == 4
    without_thoughts = [
        *tool_loop(""),
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Thanks."},
    ]
    reply = engine.generate(without_thoughts, cache_salt=salt, **ASK)
    assert reply.usage.cached_tokens == len(engine.encode(session(3))) - HEADER
    assert_same_reply(reply, engine.generate(without_thoughts, cache_salt=salt + "cold", **ASK))


def test_forks_wait_for_the_place_where_they_part(engine, salt):
    document = text(np.random.default_rng(1), 200)
    replies = engine.generate_many([document + end * 40 for end in "XYZ"], cache_salt=salt, **ASK)
    assert [reply.usage.cached_tokens for reply in replies] in ([0, 200, 200], [0, 0, 200])
    options = [{"seed": seed, "temperature": 1.0, **ASK} for seed in range(3)]
    futures = [engine.submit(session(4), cache_salt=salt, **option) for option in options]
    replies = [future.result() for future in futures]
    assert [reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies[1:]] == [HEADER] * 2
    for index, (option, reply) in enumerate(zip(options, replies, strict=True)):
        assert_same_reply(reply, engine.generate(session(4), cache_salt=f"{salt}{index}", **option))


def test_a_document_that_came_twice_is_kept_for_the_third(engine, salt):
    document = text(np.random.default_rng(0), 200)
    prompts = [[{"role": "user", "content": document + end}] for end in ("Why?", "How?", "Is it?")]
    replies = [engine.generate(prompt, cache_salt=salt, **ASK) for prompt in prompts]
    assert [reply.usage.cached_tokens > 200 for reply in replies] == [False, False, True]
    assert_same_reply(replies[2], engine.generate(prompts[2], cache_salt=salt + "cold", **ASK))


def test_states_draw_on_the_pool_and_survive_preemption(start, hybrid, engine):
    state = engine.limits.state_columns
    assert state * COLUMN >= 2 * 4 * (8 * 8 * 12 + 3 * 160)
    assert engine.generate([65], max_tokens=1).usage.peak_kv_bytes == (1 + state) * COLUMN
    small = start(hybrid, kv_memory=(44 + 3 * state) * COLUMN)
    with pytest.raises(RequestError, match=f"pool holds {(43 + state) * 16}"):
        small.submit("x" * 900)
    ask = {**ASK, "max_tokens": 450, "temperature": 1.0, "seed": 3}
    prompts = [[{"role": "user", "content": letter * 20}] for letter in "ab"]
    for prompt, reply in zip(prompts, small.generate_many(prompts, **ask), strict=True):
        assert_same_reply(reply, engine.generate(prompt, **ask))
    assert small.stats().preemptions > 0
    inside(small, lambda core: assert_pages_add_up(core.manager))
