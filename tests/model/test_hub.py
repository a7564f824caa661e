"""The real hub client against a local server, which plays the hub or a mirror of it."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from intentkv_jax.errors import ModelError
from intentkv_jax.model import find_model
from tests.model.oracle import assert_same_weights, edit_json, load
from tests.tiny import write_shards, write_tiny_model

NAME, COMMIT = "example/tiny", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.split("/", 5)[-1]
        hub.asked.append(name)
        found = self.path.startswith(f"/{NAME}/") and (hub.folder / name).is_file()
        status = 403 if name in hub.forbidden else 200 if found else 404
        body = (hub.folder / name).read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if status == 404 and not hub.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.is_mirror = write_tiny_model(tmp_path / "served"), False
    server.asked, server.forbidden = [], set()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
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


@pytest.mark.parametrize("file", ["generation_config.json", "model-00002-of-00003.safetensors"])
def test_a_failed_download_is_not_taken_for_an_absent_file_and_resumes(hub, file):
    write_shards(hub.folder)
    hub.forbidden = {file}
    with pytest.raises(ModelError, match=f"{file}.*403"):
        find_model(NAME)
    hub.forbidden = set()
    assert (find_model(NAME) / file).is_file()


def test_weights_cached_by_another_program_get_their_tokenizer(hub):
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    assert (find_model(NAME) / "tokenizer.json").is_file()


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
