"""The real hub client against a local server, which plays the hub or a mirror of it."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from intentkv_jax import Engine
from intentkv_jax.api.errors import IntentKVError, ModelError
from intentkv_jax.model import find_model
from intentkv_jax.utils import progress
from serve.cli import main
from tests.model.oracle import assert_same_weights, edit_json, load
from tests.tiny import write_shards, write_tiny_model

NAME, COMMIT = "example/tiny", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.split("/", 5)[-1]
        hub.asked.append(name)
        found = self.path.startswith(f"/{NAME}/") and (hub.folder / name).is_file()
        status = hub.statuses.get(name, 200 if found else 404)
        body = (hub.folder / name).read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if status == 404 and not hub.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body[: len(body) // 2] if name in hub.cut else body

    def do_GET(self):
        if "/tree/" in self.path or "/revision/" in self.path:
            return self.describe()
        if self.path.endswith(".safetensors"):
            self.server.on_shard()
        self.wfile.write(self.do_HEAD())

    def describe(self):
        """What `hf download` asks first."""
        files = [{"type": "file", "path": path.name, "size": 1, "oid": COMMIT} for path in self.server.folder.iterdir()]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if "/tree/" in self.path else {"id": NAME, "sha": COMMIT}).encode())

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.is_mirror = write_tiny_model(tmp_path / "served"), False
    server.asked, server.statuses, server.cut, server.on_shard = [], {}, set(), lambda: None
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_needed_files_are_fetched_once(hub, is_mirror, sharded):
    hub.is_mirror = is_mirror
    if sharded:
        write_shards(hub.folder)
    needed = {path.name for path in hub.folder.iterdir()}
    (hub.folder / "model.onnx").write_text("not needed")
    folder = find_model(NAME)
    assert {path.name for path in folder.iterdir() if path.is_file()} == needed
    assert_same_weights(load(folder), load(hub.folder))
    hub.asked.clear()
    assert find_model(NAME) == folder
    assert not hub.asked


def test_another_architecture_is_refused_before_its_weights(hub):
    edit_json(hub.folder / "config.json", model_type="gpt2", architectures=["GPT2LMHeadModel"])
    with pytest.raises(ModelError, match="GPT2LMHeadModel"):
        find_model(NAME)
    assert set(hub.asked) == {"config.json"}


@pytest.mark.parametrize(
    ("fields", "settings", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "awq"),
        ({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, {}, "longrope"),
        ({}, {"tensor_parallel_size": 3}, "tensor_parallel_size must divide"),
        ({}, {"tensor_parallel_size": 16}, "JAX finds 8"),
        ({}, {"max_model_len": 10**7}, "past the model's context"),
    ],
)
def test_what_the_config_rules_out_is_refused_before_the_weights(hub, fields, settings, cause):
    edit_json(hub.folder / "config.json", **fields)
    with pytest.raises(IntentKVError, match=cause):
        Engine.from_pretrained(NAME, **settings)
    assert set(hub.asked) == {"config.json"}


@pytest.mark.parametrize("file", ["generation_config.json", "model-00002-of-00003.safetensors"])
def test_a_failed_download_is_not_taken_for_an_absent_file_and_resumes(hub, file):
    write_shards(hub.folder)
    hub.statuses = {file: 403}
    with pytest.raises(ModelError, match=f"{file}.*403"):
        find_model(NAME)
    hub.statuses = {}
    assert (find_model(NAME) / file).is_file()


def test_each_failure_of_a_download_is_one_line_and_a_rerun_fetches_only_the_rest(hub, tmp_path, monkeypatch, capsys):
    def failure():
        with monkeypatch.context() as patch:
            patch.setattr("time.sleep", lambda _: None)  # The client waits half a minute over its retries.
            assert main(command) == 1
        return capsys.readouterr().err.splitlines()[-1]

    first, second, third = (shard.name for shard in write_shards(hub.folder))
    command = ["convert", NAME, "-o", str(tmp_path / "out")]
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        point_at(patch, deaf.getsockname()[1])
        assert re.match(r"intentkv convert: .*config\.json cannot be downloaded.*refused", failure())
    hub.statuses = {second: 500}
    assert re.match(f"intentkv convert: Cannot download {second}.*500", failure())
    hub.statuses, hub.cut = {}, {third}
    assert re.match(f"intentkv convert: Cannot download {third}.*complete message body", failure())

    hub.cut, hub.asked = set(), []
    assert main(command) == 0
    assert {first, second, third} & set(hub.asked) == {third}
    assert_same_weights(load(tmp_path / "out"), load(hub.folder))


def test_shards_download_side_by_side_under_one_bar(hub, monkeypatch):
    shards, bars, make = write_shards(hub.folder), [], progress.progress
    monkeypatch.setattr(progress, "progress", lambda **options: bars.append(make(**options)) or bars[-1])
    monkeypatch.setattr(huggingface_hub.utils.tqdm, "__init__", None)  # The client's own bars.
    hub.on_shard = threading.Barrier(len(shards), timeout=60).wait
    find_model(NAME)
    size = sum(shard.stat().st_size for shard in shards)
    assert [(bar.n, bar.total) for bar in bars] == [(size, size)]


def test_shards_of_a_vision_tower_or_a_draft_layer_are_left_on_the_hub(hub):
    shards, index = write_shards(hub.folder), hub.folder / "model.safetensors.index.json"
    extras = {"model.visual.patch.weight": "vision.safetensors", "mtp.fc.weight": "draft.safetensors"}
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | extras)
    for name in extras.values():
        (hub.folder / name).write_text("large")
    assert sorted(path.name for path in find_model(NAME).glob("*.safetensors")) == [shard.name for shard in shards]
    assert not set(extras.values()) & set(hub.asked)


def cache_all_but(hub, missing):
    """As another program would leave the cache."""
    for path in hub.folder.iterdir():
        if path.name != missing:
            huggingface_hub.hf_hub_download(NAME, path.name)


@pytest.mark.parametrize("missing", ["generation_config.json", "chat_template.jinja", "tokenizer.json", "merges.txt"])
def test_a_file_that_another_program_left_out_is_fetched(hub, missing):
    (hub.folder / "merges.txt").write_text("a b")
    cache_all_but(hub, missing)
    assert (find_model(NAME) / missing).read_bytes() == (hub.folder / missing).read_bytes()
    hub.asked.clear()
    find_model(NAME)
    assert not hub.asked


def test_offline_a_cache_serves_only_if_it_has_the_generation_config(hub, monkeypatch):
    cache_all_but(hub, "generation_config.json")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match=r"no generation_config\.json.*name its folder"):
            find_model(NAME)
    cached = huggingface_hub.hf_hub_download(NAME, "generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(find_model(NAME) / "generation_config.json") == cached


def test_a_whole_download_of_a_model_with_no_generation_config_serves_offline(hub, monkeypatch):
    (hub.folder / "generation_config.json").unlink()
    snapshot = huggingface_hub.snapshot_download(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(find_model(NAME)) == snapshot


def test_what_the_hub_lacks_is_named(hub):
    with pytest.raises(ModelError, match=r"example/other.*no model of that name"):
        find_model("example/other")
    (hub.folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="Only safetensors"):
        find_model(NAME)


def test_offline_mode_names_itself(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"(?i)offline"):
        find_model(NAME)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./absent", "no folder"),
        ("/absent/model", "no folder"),
        ("served/config.json", "is a file"),
        (".", r"no config\.json"),
        ("", "empty"),
    ],
)
def test_a_wrong_path_is_refused_without_asking_the_hub(hub, tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=cause):
        find_model(name)
    assert not hub.asked
