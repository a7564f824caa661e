import json
import logging
import re
import threading
from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from intentkv_jax import Engine
from intentkv_jax.api.session import Session
from intentkv_jax.calibration.fit import PerHeadRecipe, Recipe
from intentkv_jax.calibration.targets import Examples
from intentkv_jax.chat import Chat
from intentkv_jax.policies.networks import paper
from intentkv_jax.policies.retention_head import initial_params, load_head
from tests.engine.support import SMALL, session
from tests.model.oracle import load
from train.recipes import training
from train.recipes.labels import IGNORED, future_action_labels
from train.recipes.paper import Example, PaperRecipe, Turns, paper_loss
from train.recipes.replicas import spread
from train.traces import render

ROW_SHAPES = (2, 64), (4, 4), (4,), (4,), (4, 4)


def interrupt_call(monkeypatch, owner, name, number):
    calls, function = [], getattr(owner, name)

    def counted(*args):
        calls.append(args)
        if len(calls) == number:
            raise KeyboardInterrupt
        return function(*args)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize("policy", ["intentkv", "paper"])
def test_a_trained_head_lowers_the_validation_loss_and_runs(train, tiny, tmp_path, caplog, policy):
    with caplog.at_level(logging.INFO, "intentkv"):
        assert train("head", "--policy", policy) == 0
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", caplog.text)]
    assert losses[-1] < losses[0]
    assert sorted(path.name for path in (tmp_path / "head").iterdir()) == ["SHA256SUMS", "head.json", "weights"]
    with Engine.from_pretrained(tiny, policy=policy, head=tmp_path / "head", budget=64, **SMALL) as engine:
        engine.generate(session(5), max_tokens=1)
        assert engine.stats().evicted_pages


def test_three_devices_share_the_sessions_and_train_the_same_head(train, tiny, tmp_path, monkeypatch):
    assert train("one", "--sessions", "3") == 0
    first_jobs, placed, observe = threading.Barrier(3, timeout=300), {}, training.Observer.observe

    def together(observer, *args):
        if observer not in placed:
            placed[observer] = observer._decoder.embedding.devices() | observer._cache.pool.devices()
            first_jobs.wait()
        return observe(observer, *args)

    monkeypatch.setattr(training.Observer, "observe", together)
    assert train("three", "--sessions", "3", "--devices", "3") == 0
    assert sorted(device.id for devices in placed.values() for device in devices) == [0, 1, 2]
    one, three = (load_head(tmp_path / name, "intentkv", load(tiny)).params for name in ("one", "three"))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), one, three)


def test_the_papers_recipe_trains_the_same_head_on_three_devices():
    rng, turns, tokens = np.random.default_rng(0), 11, 200  # A whole batch and a short one.
    starts = rng.integers(50, 150, turns)
    labels = np.where(np.arange(tokens)[None] < starts[:, None], rng.random((turns, tokens)) < 0.1, IGNORED)
    states = (np.float32(rng.normal(size=shape)) for shape in ((tokens, 8), (turns, 4, 2, 8), (turns, tokens)))
    sessions, params = [Turns(*states, np.stack([starts, starts + 30], axis=1), labels)], paper.initial_params(8, 0)
    one, three = (
        recipe.run_epoch(recipe.begin(params), sessions)[0]
        for recipe in (PaperRecipe(jax.devices()[:count]) for count in (1, 3))
    )
    assert np.abs(one.params["query"]["kernel"] - params["query"]["kernel"]).max() > 5e-4
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), one, three)


@pytest.mark.parametrize("count", [3, 8])
def test_a_batch_is_split_over_the_devices_and_keeps_its_mean(tiny, count):
    rng, params = np.random.default_rng(0), initial_params("intentkv", load(tiny).config)
    session = Examples(*(np.float32(rng.uniform(0.1, 1, (256, *shape))) for shape in ROW_SHAPES))
    recipe, shards = PerHeadRecipe(jax.devices()[:count]), []
    mean = float(jax.jit(losses := recipe.losses)(params, session).mean())
    recipe.losses = lambda params, examples: shards.append(len(examples.age)) or losses(params, examples)
    assert recipe.validate(params, [session]) == pytest.approx(mean, rel=1e-5)
    assert shards == [-(-256 // count)]


def test_a_failure_on_another_device_stops_the_rest_and_is_raised(tiny):
    jobs, busy, failed = iter(range(100)), threading.Barrier(2, timeout=60), []

    def run(replica, job):
        if replica.embedding.devices() != {jax.devices()[0]}:
            failed.append(threading.current_thread())
            busy.wait()
            raise OSError("full")
        busy.wait()
        failed[0].join(60)

    with pytest.raises(OSError, match="full"):
        spread(load(tiny), jax.devices()[:2], jobs, lambda replica: replica, run)
    assert next(jobs) == 2


def test_an_interrupted_run_resumes_to_the_same_head(train, tiny, tmp_path, monkeypatch, capsys):
    assert train("whole") == 0
    sessions = interrupt_call(monkeypatch, training, "make_examples", 3)
    epochs = interrupt_call(monkeypatch, Recipe, "run_epoch", 3)
    assert train("cut") == 130
    assert train("cut", "--sessions", "2") == 1
    assert "unfinished run with other sessions" in capsys.readouterr().err
    assert [train("cut"), train("cut")] == [130, 0]
    assert (len(sessions), len(epochs)) == (5 + 1, training.PerHeadRecipe.epochs + 1)
    whole, cut = (load_head(tmp_path / name, "intentkv", load(tiny)).params for name in ("whole", "cut"))
    for name in whole:
        np.testing.assert_allclose(cut[name], whole[name], atol=1e-4)

    assert train("cut") == 1
    assert "already holds a head" in capsys.readouterr().err
    assert train(".") == 1
    assert "neither empty nor" in capsys.readouterr().err


def test_a_refused_run_does_not_block_its_folder(train, tmp_path, capsys):
    for max_tokens in ("20", "21"):
        assert train("head", "--max-tokens", max_tokens) == 1
        assert "No session has two assistant turns" in capsys.readouterr().err
    assert train("head", "--data", str(tmp_path)) == 1
    assert "inside the training data" in capsys.readouterr().err
    assert train("head", "--devices", "99") == 1
    assert "Cannot train on 99 devices" in capsys.readouterr().err


def test_the_papers_gradient_holds_no_attention_matrix():
    candidates, inputs = 32768, 4096
    params = paper.initial_params(128, 0)
    shapes = (candidates, 128), (128,), (candidates,), (inputs, 128)
    features = paper.Features(*(np.zeros(shape, np.float32) for shape in shapes), np.ones(inputs, bool))
    example = Example(features, np.zeros(candidates, np.int8), np.ones((4, 2), np.float32))
    recipe = PaperRecipe()
    gradient = jax.jit(jax.grad(lambda *inputs: recipe.losses(*inputs)[0]))
    memory = gradient.lower(params, recipe.stack([example])).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * paper.HEADS * candidates * inputs / 3


def test_labels_mark_what_the_next_five_calls_copy(tiny):
    def call(value):
        function = {"name": "get", "arguments": json.dumps({"id": value})}
        return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}

    messages = [{"role": "system", "content": "AAA"}, {"role": "user", "content": "Use AAA, then BBB."}]
    for value in ("one", "AAA", "two", "six", "ten", "far", "BBB"):
        messages += [call(value), {"role": "tool", "tool_call_id": "c", "content": "done"}]
    rendered = render(chat := Chat.from_folder(tiny), Session("s", [], messages), 4096)
    labels = future_action_labels(rendered, chat)
    assert [bytes(rendered.tokens[row == 1].tolist()) for row in labels[:3]] == [b"", b"AAA", b"BBB"]
    assert (labels[2, rendered.layout.turns[2].start :] == IGNORED).all()
    assert (labels[:, rendered.tokens > 255] == IGNORED).all()


def test_the_papers_loss_is_equation_8():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=300), rng.choice([IGNORED, 0, 1], 300, p=[0.2, 0.7, 0.1])
    s, y = torch.tensor(scores[labels != IGNORED]), torch.tensor(labels[labels != IGNORED]).double()
    entropy = functional.binary_cross_entropy_with_logits(s, y, pos_weight=(1 - y.mean()) / y.mean())
    rank = functional.softplus(s[y == 0].topk(64).values[None] - s[y == 1][:, None]).mean()
    want = entropy + 0.05 * rank + 0.01 * s.sigmoid().mean() + 0.001 * 4
    np.testing.assert_allclose(paper_loss(scores, labels, np.full(2, 3.0)), want, rtol=1e-5)
