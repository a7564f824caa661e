"""Every family through the whole engine, against transformers."""

from itertools import pairwise

import jax
import numpy as np
import pytest

from intentkv_jax.policies.intentkv import IntentKV
from tests.engine.oracle import assert_matches
from tests.engine.support import assert_pages_add_up, assert_same_reply, head_of, inside, prompts_of, session
from tests.families import FAMILIES

ASK = {"max_tokens": 6, "logprobs": 5, "ignore_eos": True}
ONE_SHAPE = {"max_step_tokens": 8, "max_sequences": 4, "max_model_len": 768}


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_equal_transformers_in_a_mixed_batch_and_with_eviction(start, family, pruned, kind):
    folder = family(kind)
    engine = start(folder, policy=IntentKV(head_of(folder, "intentkv", noise=0.5)), max_step_tokens=29)
    prompts = [np.random.default_rng(length).integers(0, 256, length) for length in (1, 7, 100, 45)]
    for prompt, reply in zip(prompts, engine.generate_many(prompts, **ASK), strict=True):
        assert_matches(folder, prompt, reply)

    warm = [engine.generate(prompt, **ASK) for prompt in prompts_of(session(5))]
    assert len(pruned) >= 2
    assert_matches(folder, engine.encode(session(5)), warm[-1], pruned)
    with pytest.raises(AssertionError):
        assert_matches(folder, engine.encode(session(5)), warm[-1])
    for before, after in pairwise(warm):
        assert after.usage.cached_tokens >= before.usage.prompt_tokens - len("<assistant\n")
    assert_same_reply(engine.generate(session(5), cache_salt="cold", **ASK), warm[-1])
    inside(engine, lambda core: assert_pages_add_up(core.manager))


@pytest.mark.skipif(jax.local_device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize(("kind", "devices"), [("qwen3_next", 2), ("qwen3_5_moe_text", 4), ("qwen3_moe", 4)])
def test_devices_share_experts_and_states_even_if_they_outnumber_the_kv_heads(start, family, pruned, kind, devices):
    folder = family(kind)
    policy = IntentKV(head_of(folder, "intentkv", noise=0.5))
    engine = start(folder, policy=policy, tensor_parallel_size=devices, **ONE_SHAPE)
    pruned.clear()
    replies = [engine.generate(prompt, **ASK) for prompt in prompts_of(session(4))]
    assert pruned
    assert replies[-1].usage.cached_tokens
    assert_matches(folder, engine.encode(session(4)), replies[-1], pruned)
    inside(engine, lambda core: assert_pages_add_up(core.manager))
