"""The scripts that drive a server, on the tiny model. BrowseComp-Plus's client and judge are stand-ins."""

import json
import sys

import pytest

from benchmarks import browsecomp, http_overhead
from tests.serve.helpers import ROOT
from tests.serve.http.support import FLAGS, start_engine
from tests.tiny import write_tiny_model

CLIENT = """
import csv, json, os, sys, urllib.request
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert os.environ["QWEN_AGENT_MAX_LLM_CALL_PER_RUN"] == "32"
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for number, (name, text) in enumerate(csv.reader(open(flags["--query"], newline=""), delimiter="\\t")):
    body = {"model": flags["--model"], "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    try:
        opener.open(flags["--model-server"] + "/chat/completions", json.dumps(body).encode()).read()
    except OSError:
        continue
    record = {"query_id": name, "status": "incomplete" if text == "hard" else "completed", "text": text}
    with open(f"{flags['--output-dir']}/run_{number}.json", "w") as file:
        json.dump(record, file)
"""
JUDGE = """
import json, pathlib, sys
runs, evals = map(pathlib.Path, sys.argv[2::2])
(evals / "mirror").mkdir(parents=True)
for path in runs.glob("*.json"):
    record = json.loads(path.read_text())
    verdict = {"query_id": record["query_id"], "judge_result": {"correct": record["text"] == "easy"}}
    (evals / "mirror" / f"{path.stem}_eval.json").write_text(json.dumps(verdict))
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def engine(tiny):
    with start_engine(tiny) as engine:
        yield engine


@pytest.fixture
def sweep(tiny, tmp_path, monkeypatch):
    files = {
        "search_agent/qwen_client.py": CLIENT,
        "scripts_evaluation/evaluate_run.py": JUDGE,
        "topics-qrels/queries.tsv": f"1\teasy\n2\thard\n3\ttricky\n4\t{'too long' * 1000}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(ROOT)
    # Without YaRN, the server shares its compiled programs with the other tests.
    monkeypatch.setattr(browsecomp, "SERVER_FLAGS", (*FLAGS, "--no-warm-up"))
    flags = ["--checkout", tmp_path, "--python", sys.executable, "--mcp-url", "unused", "-o", tmp_path / "out"]
    flags += ["--model", tiny, "--policies", "paper-rule", "--budgets", 64, "--workers", 2]
    return lambda *more: browsecomp.main([*map(str, flags), *more])


def test_the_sweep_counts_a_failed_query_as_wrong_and_resumes(sweep, tmp_path, capsys):
    assert sweep() == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["cell"], row["queries"], row["missing"], row["evaluated"]) == ("paper-rule-64", 4, 1, 3)
    assert (row["completion"], row["raw_accuracy"], row["true_accuracy"], row["kv_read_share"]) == (0.5, 0.5, 0.25, 1)

    (log := tmp_path / "out/paper-rule-64/server.log").unlink()
    assert sweep("--limit", "2") == 0
    assert json.loads(capsys.readouterr().out)["true_accuracy"] == 0.5
    assert not log.exists()

    assert sweep("--page-size", "8") == 1
    assert "other flags" in capsys.readouterr().err


def test_the_sweep_reports_a_server_that_does_not_start(sweep, capsys):
    assert sweep("--host", "") == 1
    assert "server.log" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--budget 32", "give --budgets"),
        ("--api-key=k", "--api-key cannot"),
        ("--policies paper-rule paper", "needs a head"),
        ("--policies intentkv intentkv=head", "twice"),
    ],
)
def test_the_sweep_refuses_bad_flags_before_any_server_starts(sweep, tmp_path, capsys, flags, words):
    assert sweep(*flags.split()) == 1
    assert words in capsys.readouterr().err
    assert not list(tmp_path.glob("**/server.log"))


def test_every_mode_of_the_overhead_benchmark_does_the_same_work(engine):
    before = engine.stats().completion_tokens
    result = http_overhead.measure(engine, http_overhead.Load(sessions=2, turns=2, input=20, output=3), rounds=1)
    assert engine.stats().completion_tokens - before == (1 + len(http_overhead.MODES)) * 2 * 2 * 3
    assert result["share_of_python"].keys() == {"http", "http_stream"}
