"""One request has one answer, whatever was cached; and as much as possible is reused."""

import json
import shutil
from itertools import takewhile

import numpy as np
import pytest

from intentkv_jax.cache.prefix import chain
from tests.engine.support import assert_pages_add_up, assert_same_reply, inside, prompts_of, session, text
from tests.tiny import write_tiny_model

ASK = {"temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True}


def shared_length(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


@pytest.fixture(scope="module")
def qwen3_tokens(data, tmp_path_factory):
    """A tiny model with Qwen3's tokenizer and template."""
    folder = write_tiny_model(tmp_path_factory.mktemp("qwen3"), vocab_size=151936, max_position_embeddings=32768)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    for name in ("tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(data / "qwen" / "Qwen3-8B" / name, folder / name)
    return folder


def test_cold_equals_warm_and_needs_no_more_memory(start, policy):
    engine = start(policy=policy)
    warm = [engine.generate(prompt, **ASK) for prompt in prompts_of(session(6))]
    cold = engine.generate(session(6), cache_salt="cold", **ASK)
    again = engine.generate(session(6), **ASK)
    assert cold.usage.cached_tokens == 0 < warm[-1].usage.cached_tokens
    assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
    assert cold.usage.peak_kv_bytes <= max(reply.usage.peak_kv_bytes for reply in warm)
    assert_same_reply(cold, warm[-1])
    assert_same_reply(cold, again)


def test_a_reply_fed_back_is_reused_whole(engine, salt):
    tokens = engine.encode(session(4))
    ask = engine.encode("<|im_end|>\n<|im_start|>user\nAnd then what happened?<|im_end|>\n<|im_start|>assistant\n")
    for _ in range(3):
        first = engine.generate(tokens, cache_salt=salt, **ASK)
        known = len(tokens) + len(first.token_ids) - 1
        tokens = np.concatenate([tokens, first.token_ids, ask])
        warm = engine.generate(tokens, cache_salt=salt, **ASK)
        assert warm.usage.cached_tokens == known
    assert_same_reply(warm, engine.generate(tokens, cache_salt=salt + "cold", **ASK))


def test_alone_equals_in_a_batch(start, policy):
    engine = start(policy=policy)
    prompts = [session(turns, seed) for seed, turns in enumerate([5, 1, 3, 6, 2, 4, 4])]
    together = engine.generate_many(prompts, **ASK)
    for index, (prompt, reply) in enumerate(zip(prompts, together, strict=True)):
        assert_same_reply(reply, engine.generate(prompt, cache_salt=str(index), **ASK))
    inside(engine, lambda core: assert_pages_add_up(core.manager))


def test_forks_share_their_prefix_and_do_not_disturb_each_other(engine, salt):
    options = [ASK | {"seed": seed, "temperature": 1.0} for seed in range(4)]
    futures = [engine.submit(session(5), cache_salt=salt, **option) for option in options]
    replies = [future.result() for future in futures]
    assert [reply.usage.cached_tokens > reply.usage.prompt_tokens - 16 for reply in replies] == [0, 1, 1, 1]
    assert len({reply.token_ids for reply in replies}) == 4
    for index, (option, reply) in enumerate(zip(options, replies, strict=True)):
        assert_same_reply(reply, engine.generate(session(5), cache_salt=f"{salt}{index}", **option))


def test_a_shared_document_is_reused_and_query_memory_comes_out_the_same(engine, salt):
    document = text(np.random.default_rng(0), 300)
    sessions = [[{"role": "user", "content": document + end}, *session(3)[2:]] for end in ("Why?", "How?", "Is it?")]
    replies = [engine.generate(messages, cache_salt=salt, **ASK) for messages in sessions]
    shared = shared_length(*map(engine.encode, sessions[:2]))
    assert replies[1].usage.cached_tokens > shared - 32
    assert replies[2].usage.cached_tokens > shared - 32
    assert_same_reply(replies[2], engine.generate(sessions[2], cache_salt=salt + "cold", **ASK))


def test_plain_text_prompts_wait_for_the_prefix_that_they_share(engine, salt):
    document = text(np.random.default_rng(1), 200)
    replies = engine.generate_many([document + end for end in "XYZ"], cache_salt=salt, **ASK)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 200, 200]


def test_only_equal_salts_and_budgets_share(start):
    engine = start()
    keys = [{}, {"kv_budget": 32}]
    keys += [{"cache_salt": salt} for salt in ("a", "b", "", "64", engine.name, repr(engine.policy))]
    for hit in (False, True):
        for key in keys:
            assert bool(engine.generate(session(2), max_tokens=1, **key).usage.cached_tokens) == hit


def test_parts_of_a_key_stay_distinct():
    assert len({chain(b"ab", b"c"), chain(b"a", b"bc"), chain(b"abc"), chain(b"abc", b"")}) == 4


def test_equal_tokens_after_another_prefix_are_no_hit(engine, salt):
    first = session(4)
    second = [first[0], {"role": "user", "content": "X" + first[1]["content"][1:]}, *first[2:]]
    engine.generate(first, cache_salt=salt, **ASK)
    reply = engine.generate(second, cache_salt=salt, **ASK)
    assert reply.usage.cached_tokens <= shared_length(engine.encode(first), engine.encode(second))
    assert_same_reply(reply, engine.generate(second, cache_salt=salt + "cold", **ASK))


@pytest.mark.parametrize("thinking", [False, True])
def test_dropped_think_blocks_cost_only_what_follows_them(start, qwen3_tokens, thinking):
    engine = start(qwen3_tokens, budget=32, kv_memory=20 * 4 * 2048)
    ask = {"chat_template_kwargs": {"enable_thinking": thinking}, **ASK}
    messages = session(3)
    anchor = len(engine.encode(messages)) - 3
    engine.generate(messages, **ask)
    for round_ in range(6 if thinking else 0):
        call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {"page": round_}}}
        messages.append({"role": "assistant", "reasoning_content": "Look again.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": f"Nothing is on page {round_}."})
        engine.generate(messages, **ask)
    before = engine.encode(messages, **ask)
    messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks. What next?"}]
    reply = engine.generate(messages, **ask)
    assert anchor <= reply.usage.cached_tokens <= shared_length(before, engine.encode(messages, **ask)) < len(before)
    assert_same_reply(reply, engine.generate(messages, cache_salt="cold", **ask))


def test_replaying_tau_retail_reuses_what_each_prompt_shares_with_the_last(start, qwen3_tokens, data):
    engine = start(qwen3_tokens, budget=512, max_model_len=32768, max_step_tokens=256)
    cached = shared = 0
    for line in (data / "test" / "tau_retail.jsonl").read_bytes().splitlines()[:4]:
        trace, previous = json.loads(line), None
        for messages in prompts_of(trace["messages"])[:-1]:
            tokens = engine.encode(messages, tools=trace["tools"])
            usage = engine.generate(messages, tools=trace["tools"], max_tokens=2).usage
            if previous is not None:
                cached, shared = cached + usage.cached_tokens, shared + shared_length(previous, tokens)
            previous = tokens
    assert engine.stats().evicted_pages > 0
    assert 0.95 <= cached / shared <= 1.01


def test_a_short_fork_of_a_long_input_equals_a_cold_request(start, policy):
    engine, (system, _, *rest) = start(policy=policy), session(4)
    options = {"max_tokens": 2, "logprobs": 0}
    for shared in (26, 58):  # Just past the end of a prefill chunk.
        long, short = ([system, {"role": "user", "content": "a" * shared + end}, *rest] for end in ("b" * 200, ""))
        engine.generate(long, cache_salt=f"warm {shared}", **options)
        warm = engine.generate(short, cache_salt=f"warm {shared}", **options)
        assert_same_reply(warm, engine.generate(short, cache_salt=f"cold {shared}", **options))
