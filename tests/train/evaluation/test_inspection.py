import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from benchmarks.byte_tokenizer import byte_tokenizer
from intentkv_jax.chat import Chat
from serve.cli import main
from tests.engine.support import SMALL, session
from tests.tiny import write_tiny_model
from train.evaluation.inspection import Setup, build_page
from train.traces import Session, render

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='ran'\"> &amp; {{data}} 你好 🦜🦜🦜🦜🦜 \u2028"
MESSAGES = [{"role": role, "content": MARKUP} for role in ("user", "assistant") * 3]
DRIVER = """<script>
const look = () => ({
  status: document.querySelector("#status").textContent,
  legend: [...document.querySelector("#legend").textContent.matchAll(/([0-9]+)% of tokens/g)].map(found => +found[1]),
  spans: [...document.querySelectorAll("#text span:not([hidden])")].map(
    span => [span.textContent, span.className, getComputedStyle(span).backgroundColor]),
});
const last = look();
document.querySelector("#previous").click();
const seen = {last, previous: look(), title: document.title, images: document.images.length};
seen.setup = document.querySelector("#setup").textContent;
document.body.appendChild(document.createElement("output")).textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture(scope="module")
def chat():
    return Chat(byte_tokenizer())


@pytest.fixture
def traces(tmp_path):
    path = tmp_path / "traces.jsonl"
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in (session(1), session(7))))
    return path


def inspect(traces, output, *flags):
    return main(["inspect", str(traces), "-o", str(output), "--model", "absent", *map(str, flags)])


def made_up_page(chat, messages, *, heads=4, page_size=16):
    """Page `n` is held by `n` heads, modulo one more than there are."""
    rendered = render(chat, Session(MARKUP, [], messages), 2**20)
    holders = [np.arange(start) // page_size % (heads + 1) for start, _ in rendered.replies]
    return build_page(Setup(MARKUP, "made-up", 64, heads, page_size, 4, (1, 3)), chat, rendered, holders)


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def transcript(messages):
    return "\n".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>" for message in messages)


@pytest.mark.parametrize("page_size", [1, 16])
def test_the_text_survives_whole(chat, page_size):
    page = made_up_page(chat, MESSAGES, page_size=page_size)
    assert "".join(text for _, text in data_of(page)["pieces"]) == transcript(MESSAGES)
    assert "<img" not in page
    assert "://" not in page


@pytest.mark.parametrize(("page_size", "limit"), [(16, 400_000), (1, 5_000_000)])
def test_a_long_session_makes_a_small_page(chat, page_size, limit):
    messages = [{"role": role, "content": "word " * 48} for role in ("user", "assistant") * 60]
    page = made_up_page(chat, messages, heads=288, page_size=page_size)
    assert data_of(page)["turns"][-1]["end"] > 30_000
    assert len(page) < limit


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_in_a_browser(chat, tmp_path):
    path = tmp_path / "page.html"
    path.write_text(made_up_page(chat, MESSAGES, heads=24, page_size=1) + DRIVER, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root otherwise.
    result = subprocess.run(
        ["chromium", *flags, "--dump-dom", path.as_uri()], capture_output=True, check=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r"<output>(.*)</output>", result.stdout.decode())[1]))
    assert (seen["title"], seen["images"]) == (MARKUP, 0)
    assert "24 KV heads in layers 1, 3 (from 0); the other 2 are recurrent" in seen["setup"]
    for view, turn in (seen["last"], 3), (seen["previous"], 2):
        texts, kinds, colours = zip(*view["spans"], strict=True)
        assert view["status"].startswith(f"Turn {turn} of 3")
        assert "".join(texts) == transcript(MESSAGES[: 2 * turn])
        assert "".join(text for text, kind, _ in view["spans"] if kind == "reply") == MARKUP + "<|im_end|>"
        assert kinds[:26] == ("lost", "few", *["some"] * 4, *["many"] * 18, "all", "lost")
        assert len(set(colours[:26])) == 5
        assert view["legend"] == pytest.approx([4, 4, 16, 72, 4], abs=1.5)


def test_the_command_shows_eviction(traces, tmp_path, capsys):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    flags += ["--model", write_tiny_model(tmp_path / "tiny"), "--policy", "paper-rule", "--budget", 64]
    assert inspect(traces, tmp_path / "page.html", "--session", 1, *flags) == 0
    assert "6 turns" in capsys.readouterr().out
    data = data_of((tmp_path / "page.html").read_text(encoding="utf-8"))
    first, *_, last = data["turns"]
    assert first["live"] == first["start"]
    assert last["live"] < 0.6 * last["start"]
    assert last["holders"][0] == last["holders"][-1] == data["heads"]
    assert 0 in last["holders"]


@pytest.mark.parametrize(
    ("output", "index", "cause"),
    [
        ("traces.jsonl", 1, "same file as the input"),
        ("link.html", 1, "same file as the input"),
        ("absent/page.html", 1, "does not exist"),
        (".", 1, "must be a regular file"),
        ("page.html", 0, "no assistant message"),
        ("page.html", 2, "numbered 0 to 1"),
        ("page.html", -1, "at least 0"),
    ],
)
@pytest.mark.parametrize("as_folder", [False, True])
def test_refusals_come_before_the_model_loads(traces, tmp_path, capsys, as_folder, output, index, cause):
    before = traces.read_bytes()
    (tmp_path / "link.html").symlink_to(traces)
    assert inspect(tmp_path if as_folder else traces, tmp_path / output, "--session", index) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert traces.read_bytes() == before
