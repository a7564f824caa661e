"""Every command, as a user chains them, on a hybrid mixture of experts in the hub's layout."""

import json
import shutil
from pathlib import Path

import pytest

from serve.cli import main
from serve.http.server import serve_in_thread
from tests.engine.oracle import masked_pass
from tests.families import as_on_the_hub
from tests.formats.values import TRAINING
from tests.formats.write_samples import MESSAGES
from tests.serve.helpers import read_records, write_lines
from tests.serve.http.support import Http
from tests.train.evaluation.test_evaluation import FLAGS
from tests.train.evaluation.test_inspection import data_of
from train import residual


def test_convert_train_eval_inspect_batch_and_serve(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = family("qwen3_5_moe_text")
    as_on_the_hub(shutil.copytree(source, tmp_path / "hub"))
    assert main(["convert", "hub", "-o", "model"]) == 0

    write_lines(Path("traces.jsonl"), [{"messages": MESSAGES}])
    assert residual.main(["--model=hub", "--data=traces.jsonl", "--out=head", *TRAINING]) == 0
    flags = [
        "--model=model",
        "--head=head",
        "--budget=32",
        "--dtype=float32",
        *FLAGS,
        "--max-step-tokens=8",
    ]  # One shape to compile.

    assert main(["eval", "traces.jsonl", "--json=rows.json", *flags]) == 0
    full, pruned = json.loads(Path("rows.json").read_text())
    assert pruned["kl"] > 0
    assert pruned["live_rows"] < full["live_rows"]
    assert pruned["prefix_hit"] > 0.3

    assert main(["inspect", "traces.jsonl", "-o", "page.html", *flags]) == 0
    page = data_of(Path("page.html").read_text(encoding="utf-8"))
    assert (page["layers"], page["attention_layers"], page["heads"]) == (4, [1, 3], 4)

    prompt, chat = list(range(65, 105)), {"messages": MESSAGES[:3], "max_tokens": 4, "temperature": 0}
    text = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    write_lines(Path("requests.jsonl"), [{"url": "/v1/completions", "body": text}, chat])
    assert main(["batch", "requests.jsonl", "-o", "replies.jsonl", *flags]) == 0
    completed, answered = (record["response"]["body"]["choices"][0] for record in read_records(Path("replies.jsonl")))
    likeliest = masked_pass(source, prompt)[0][-1].max()
    assert completed["logprobs"]["token_logprobs"] == [pytest.approx(likeliest, abs=3e-4)]

    def ask_once(engine, settings, _):
        with serve_in_thread(engine, settings) as url:
            served.append(Http(url).post(chat | {"model": "model"}).json["choices"][0])

    served = []
    monkeypatch.setattr("serve.http.server.serve", ask_once)
    assert main(["serve", "--port=0", "--no-warm-up", *flags]) == 0
    assert served == [answered]
