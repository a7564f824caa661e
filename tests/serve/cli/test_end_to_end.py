"""The commands and the example, on the real engine."""

import json
import random
import signal
import subprocess
import sys
import time

from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from examples import rollout
from serve.cli import main
from tests.serve.helpers import ROOT, chat_line, read_records, write_lines
from train.traces.generated import generate_session

SMALL = ("--kv-memory", "16MiB", "--max-sequences", "2")


def test_a_mixed_file_on_a_converted_model(batch, tiny_model, source, output, tmp_path, capsys):
    model, report = tmp_path / "converted", tmp_path / "report.json"
    assert main(["convert", tiny_model, "-o", str(model)]) == 0
    prompts = generate_session(0, questions=2, events=1).prompts()
    turns = [{"id": f"turn-{len(prompt)}", "messages": prompt, "max_tokens": 2} for prompt in prompts]
    lines = [
        chat_line("chat", n=2, logprobs=True, top_logprobs=2, ignore_eos=True),
        chat_line("long", "x" * 5000),
        b"[]",
        b'{"broken',
        {"custom_id": "role", "messages": [{"role": "wizard", "content": "Hi"}]},
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": ["Hi", [1, 2]], "logprobs": 1}},
        {"custom_id": "response", "url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 2}},
        *random.Random(0).sample(turns, len(turns)),
    ]
    write_lines(source, lines)
    assert batch("--model", model, "--budget", 64, "--report", report, *SMALL) == 0

    records = read_records(output)
    errors = [(record["error"]["line"], record["error"]["code"]) for record in records if record["error"]]
    assert errors == [
        (2, "context_length_exceeded"),
        (3, "invalid_request"),
        (4, "invalid_json"),
        (5, "invalid_request"),
    ]
    bodies = {record["custom_id"]: record["response"]["body"] for record in records if record["response"]}
    assert {body["model"] for body in bodies.values()} == {str(model)}
    chat = ChatCompletion.model_validate(bodies["chat"], strict=True)
    assert [len(choice.logprobs.content) for choice in chat.choices] == [3, 3]
    assert len(Completion.model_validate(bodies["text"], strict=True).choices) == 2
    Response.model_validate(bodies["response"], strict=True)

    usages = [bodies[turn["id"]]["usage"] for turn in turns]
    reused = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:])
    assert reused > 0.9 * sum(usage["prompt_tokens"] for usage in usages[:-1])

    written = json.loads(report.read_text())
    assert (written["format"], written["lines"]) == (1, {"answered": 9, "failed": 4, "resumed": 0})
    engine = written["engine"]
    assert engine["stats"]["evicted_pages"] > 0
    assert 0 < engine["mean_peak_kv_bytes"] < engine["mean_full_kv_bytes"]
    assert f"attention: {engine['kernels']['attention']}" in capsys.readouterr().out


def test_a_run_survives_ctrl_c_and_sigkill(batch, tiny_model, source, output):
    ids = [f"request-{index}" for index in range(60)]
    write_lines(source, [chat_line(name, name, max_tokens=24, ignore_eos=True) for name in ids])
    flags = ["--model", tiny_model, *SMALL]

    def stop_after_a_new_line(how):
        before = output.read_bytes().count(b"\n")
        command = [sys.executable, "-m", "serve.batch", source, "-o", output, *flags]
        # A test runner started in the background ignores SIGINT, and its children would inherit that.
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
        signal.signal(signal.SIGINT, usual)
        try:
            while process.poll() is None and output.read_bytes().count(b"\n") == before:
                time.sleep(0.005)
            process.send_signal(how)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
        assert "Traceback" not in errors
        return process.returncode

    output.touch()
    assert stop_after_a_new_line(signal.SIGINT) == 130
    assert stop_after_a_new_line(signal.SIGKILL) == -signal.SIGKILL
    kept, _, _ = output.read_bytes().rpartition(b"\n")
    assert 2 <= len(read_records(output)) < len(ids)
    assert batch(*flags) == 0
    assert output.read_bytes().startswith(kept)
    assert [record["custom_id"] for record in read_records(output) if record["response"]] == ids


def test_the_demo(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("serve.cli.demo.QUESTIONS", 2)
    monkeypatch.setattr("serve.cli.demo.KV_MEMORY", 2**24)
    assert main(["demo", "--model", tiny_model]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("peak KV")]
    full, full_unit, pruned, pruned_unit = row.split()[-4:]
    scale = {"kB": 1e3, "MB": 1e6}
    assert float(pruned) * scale[pruned_unit] < float(full) * scale[full_unit]


def test_the_rollout_example(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollout.py", "--model", tiny_model, "--samples", "1", "--max-tokens", "4"])
    rollout.main()
    traces = map(json.loads, capsys.readouterr().out.split("\n")[:-1])
    assert [(trace["task"], trace["messages"][2]["role"]) for trace in traces] == [
        (task, "assistant") for task in rollout.TASKS
    ]
