"""What a release wrote opens whole in every later one. If a test here fails, mend the reader, never the sample."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from intentkv_jax.chat import Chat
from serve import cli
from tests.engine.support import SMALL
from tests.formats.values import BATCH, TRAINING, values
from train import residual
from train.recipes import training


@pytest.fixture(params=sorted(path.name for path in Path(__file__).parent.glob("version-*")))
def samples(request, tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / request.param, tmp_path / "samples")
    monkeypatch.chdir(folder)
    return folder


def read(name):
    return json.loads(Path(name).read_text())


def test_weights_heads_and_examples_give_the_same_values(samples):
    found, stored = values(samples), read("values.json")
    assert found.keys() == stored.keys()
    for name, value in stored.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-3, atol=1e-6, err_msg=name)
    assert Chat.from_folder(samples / "model").markers


def test_an_unfinished_run_ends_with_the_same_head(samples, monkeypatch):
    monkeypatch.setattr(training, "Observer", None)
    assert residual.main(["--model", "model", "--data", "traces.jsonl", "--out", "run", *TRAINING]) == 0
    assert read("run/head.json")["digest"] == read("head-intentkv/head.json")["digest"]


def test_a_batch_output_counts_as_done(samples):
    before = Path("replies.jsonl").read_bytes()
    command = ["batch", "requests.jsonl", "-o", "replies.jsonl", "--head", "head-intentkv", "--report", "report.json"]
    assert cli.main([*command, *BATCH]) == 0
    assert read("report.json")["lines"] == {"answered": 1, "failed": 1, "resumed": 2}
    assert Path("replies.jsonl").read_bytes() == before


def test_a_reference_gives_the_same_row(samples, monkeypatch):
    monkeypatch.setattr("intentkv_jax.engine.find_model", lambda _: samples / "model")
    monkeypatch.setattr("train.evaluation.measure.measure", None)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    outputs = "--json", "again.json", "--reference", "reference.npz"
    assert cli.main(["eval", "traces.jsonl", "--policy", "full", *outputs, *BATCH, *flags]) == 0
    (stored,), (again,) = read("rows.json"), read("again.json")
    assert stored.items() <= again.items()
