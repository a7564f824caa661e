"""`intentkv serve`: its flags, and a real process."""

import argparse
import json
import re
import signal
import socket
import subprocess
import sys

import pytest

from serve.cli import main
from serve.cli import serve as command
from serve.cli.options import settings_from
from serve.http.settings import ServerSettings
from tests.serve.helpers import ROOT
from tests.serve.http.support import FLAGS, PATIENCE, Answer, Http, answer_of, user, wait_until


@pytest.fixture(autouse=True)
def no_inherited_key(monkeypatch):
    for name in command.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def parse(flags=""):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(["--model", "m", *flags.split()])


def test_it_listens_on_loopback_by_default():
    settings = command.server_settings_from(parse())
    assert (settings, settings.host, settings.port) == (ServerSettings(), "127.0.0.1", 8000)


def test_vllms_flags():
    args = parse(
        "--host 0.0.0.0 --port 81 --served-model-name a b --api-key k --max-model-len 99 --max-num-seqs 3 "
        "--max-num-batched-tokens 64 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    )
    assert command.server_settings_from(args) == ServerSettings(
        host="0.0.0.0", port=81, names=("a", "b"), api_keys=("k",)
    )
    settings = settings_from(args)
    assert (settings.max_model_len, settings.max_sequences, settings.max_step_tokens) == (99, 3, 64)


@pytest.mark.parametrize("variable", command.KEY_VARIABLES)
def test_a_key_can_come_from_the_environment(monkeypatch, variable):
    monkeypatch.setenv(variable, "inherited")
    assert command.server_settings_from(parse()).api_keys == ("inherited",)
    assert command.server_settings_from(parse("--api-key given")).api_keys == ("given",)


def test_an_empty_key_in_the_environment_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert command.server_settings_from(parse()).api_keys == ()
    monkeypatch.setenv("INTENTKV_API_KEY", "")
    with pytest.raises(ValueError, match="not empty"):
        command.server_settings_from(parse())


@pytest.mark.parametrize("config", ["[", "[]", '{"top_p": 2}', '{"top_k": null}', '{"seed": 1}'])
def test_bad_sampling_defaults_are_refused(config, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--model", "m", "--override-generation-config", config])
    assert "--override-generation-config" in capsys.readouterr().err


def test_bad_settings_take_one_line_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {"in use": ["--port", str(taken.getsockname()[1])], "65535": ["--port", "70000"]}
        for words, flags in (cases | {"API key": ["--api-key", ""], "host is empty": ["--host", ""]}).items():
            assert main(["serve", "--model", "/no/such/model", *flags]) == 1
            (message,) = capsys.readouterr().err.splitlines()
            assert words in message


def test_sigterm_lets_running_requests_finish(tiny, tmp_path):
    def refuses():
        try:
            return http.get("/health").status != 200
        except ConnectionError:
            return True

    log, secret = tmp_path / "log", "swordfish"
    flags = [*FLAGS, "--port", "0", "--no-warm-up", "--override-generation-config", '{"top_k": 1}']
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "serve", "serve", "--model", tiny, *flags], cwd=ROOT, stderr=file
        )
    try:
        wait_until(lambda: "Listening" in log.read_text() or process.poll() is not None)
        http = Http(re.search(r"Listening on (http://127\.0\.0\.1:\d+)", log.read_text())[1])
        body = {"model": str(tiny), "messages": user(secret), "max_tokens": 100, "ignore_eos": True, "temperature": 1}
        stream = http.send(body | {"stream": True}).getresponse()
        # Its last byte is held back, so this request is surely under way when the signal comes.
        raw = json.dumps(body).encode()
        late = http.send(raw[:-1], headers={"content-length": len(raw)})
        wait_until(lambda: http.metric("http_queue") + http.metric("requests_total") >= 2)
        process.send_signal(signal.SIGTERM)
        wait_until(refuses)
        late.send(raw[-1:])

        whole, chunks = answer_of(late).json, [event["choices"][0] for event in Answer(stream).events]
        assert (whole["usage"]["completion_tokens"], chunks[-1]["finish_reason"]) == (100, "length")
        # Unseeded, they agree only because of the overridden top_k.
        assert (
            "".join(chunk["delta"].get("content", "") for chunk in chunks) == whole["choices"][0]["message"]["content"]
        )
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()
    assert log.read_text().count("/v1/chat/completions 200") == 2
    assert secret not in log.read_text()
