"""A full disk, a kill and a cut file: each gives one line, and loses nothing."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model import convert
from intentkv_jax.policies.retention_head import load_head
from intentkv_jax.utils import files
from serve.cli import main
from tests.engine.support import SMALL, session
from tests.model.oracle import assert_same_weights, load
from train.recipes import training, workspace

CONVERT_EACH = """
import resource, sys
from serve.cli import main

out, whole, *cut = sys.argv[1:]
statuses = [main(["convert", model, "-o", out]) for model in cut]
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
print(*statuses, main(["convert", whole, "-o", out]))
"""

# After one transfer fails, Orbax closes its event loop under those still in flight.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@contextmanager
def full_disk(name):
    """No file can grow past 100 bytes while the output `name` is written. The compile cache is spared."""
    writing, limits = files.writing, resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextmanager
    def limited(path):
        try:
            if path.name == name:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            with writing(path):
                yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "writing", limited)
        patch.setattr(workspace, "writing", limited)
        yield


def cut_largest(folder):
    largest = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    return largest


def complaint(capsys):
    return capsys.readouterr().err.splitlines()[-1]


@pytest.fixture(scope="module")
def compiled():
    """One observer and one recipe, so that the many runs here compile once."""
    observers, create, recipe = [], training.Observer, training.PerHeadRecipe()
    recipe.epochs = 2

    def observer(*args, **options):
        observers[:] = observers or [create(*args, **options)]
        observers[0]._previous = observers[0]._previous[:0]
        return observers[0]

    return observer, lambda _: recipe


@pytest.fixture
def run(train, compiled, monkeypatch):
    monkeypatch.setattr(training, "Observer", compiled[0])
    monkeypatch.setattr(training, "PerHeadRecipe", compiled[1])
    return lambda out: train(out, "--sessions", "1")


@pytest.fixture
def digest(tiny, tmp_path):
    decoder = load(tiny)

    def digest(out):
        assert sorted(path.name for path in (tmp_path / out).glob("[!.]*")) == ["SHA256SUMS", "head.json", "weights"]
        return load_head(tmp_path / out, "intentkv", decoder).digest

    return digest


def test_training_resumes_from_whatever_a_kill_leaves(run, digest, tmp_path, monkeypatch):
    out, stages = tmp_path / "whole", []

    def copying(step):
        def copy_first(path, *args, **options):
            if Path(path).is_relative_to(out) and Path(path).exists():
                stages.append(shutil.copytree(out, tmp_path / f"killed-{len(stages)}"))
            return step(path, *args, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for owner, name in (os, "rename"), (os, "replace"), (shutil, "rmtree"):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        assert run(out) == 0
    left = "\n".join(str(path.relative_to(stage)) for stage in stages for path in stage.rglob("*"))
    for draft in (".unfinished.partial", ".session-0.npz.partial", ".epoch-2.partial", "\nweights.", ".head.json"):
        assert draft in left
    for stage in stages:
        if not (stage / "head.json").exists() or (stage / "unfinished").exists():
            assert run(stage) == 0
            assert not list(stage.glob(".*"))
        assert digest(stage) == digest(out)


def test_training_resumes_after_a_full_disk_at_each_stage_and_after_cut_files(run, digest, tmp_path, capsys):
    work = tmp_path / "out" / "unfinished"
    for file in ("session-0.npz", "epoch-2"):
        with full_disk(file):
            assert run("out") == 1
        assert f"{file}: File too large. The finished sessions and epochs are saved" in complaint(capsys)
    assert sorted(path.name for path in work.glob("[!.]*")) == ["epoch-1", "run.json", "session-0.npz"]

    os.truncate(examples := work / "session-0.npz", 1000)
    assert run("out") == 1
    assert f"{examples} is cut short or damaged. Delete it" in complaint(capsys)
    examples.unlink()
    cut_largest(work / "epoch-1")
    assert run("out") == 1
    assert f"Delete {work / 'epoch-1'}" in complaint(capsys)
    shutil.rmtree(work / "epoch-1")

    with full_disk("out"):
        assert run("out") == 1
    assert "out: File too large" in complaint(capsys)
    assert (run("out"), run("whole")) == (0, 0)
    assert digest("out") == digest("whole")

    cut_largest(tmp_path / "out")
    with pytest.raises(ModelError, match="cut short"):
        digest("out")


def test_convert_prints_one_line_for_a_cut_file_or_a_full_disk(tiny, tmp_path):
    data = convert(tiny, tmp_path / "data")
    index = shutil.copytree(data, tmp_path / "index")
    for folder in (data, index):  # As in version 1, where it is Orbax that meets the damage.
        (folder / "SHA256SUMS").unlink()
        (folder / "intentkv.json").write_text('{"format_version": 1}')
    os.truncate(index / "weights" / "state" / "manifest.ocdbt", 50)
    cut_largest(data)
    shard = cut_largest(shutil.copytree(tiny, tmp_path / "safetensors"))
    command = [sys.executable, "-c", CONVERT_EACH, out := tmp_path / "out", tiny, data, index, shard.parent]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1"] * 4
    causes = f"{data}/weights is missing, cut short", "index cannot be read", f"{shard} is cut short", "File too large"
    for line, cause in zip(result.stderr.splitlines(), causes, strict=True):
        assert cause in line
    assert_same_weights(load(convert(tiny, out)), load(tiny))


@pytest.mark.parametrize(
    ("command", "flag"), [("eval", "--json"), ("eval", "--plot"), ("eval", "--reference"), ("inspect", "-o")]
)
def test_a_full_disk_keeps_the_old_output_and_the_figures(tiny, tmp_path, capsys, command, flag):
    (traces := tmp_path / "traces.jsonl").write_text(json.dumps({"messages": session(2)}))
    old = {} if flag == "--reference" else {"out.svg": "old"}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    argv = [command, traces, "--model", tiny, "--policy=full", flag, tmp_path / "out.svg", *flags]
    with full_disk("out.svg"):
        assert main(list(map(str, argv))) == 1
    printed = capsys.readouterr()
    assert printed.err.endswith(f"intentkv {command}: Cannot write {tmp_path / 'out.svg'}: File too large.\n")
    assert ("live_rows" in printed.out) == (command == "eval")
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path != traces} == old
