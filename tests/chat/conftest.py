from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks.byte_tokenizer import byte_tokenizer
from intentkv_jax.chat import Chat
from intentkv_jax.chat.loading import load_tokenizer
from tests.chat.helpers import LLAMA_3, Model, llama_tokenizer
from tests.chat.templates import TOKENIZERS, chatml_tokenizer

QWEN = {"qwen3": "Qwen3-8B", "qwen2.5": "Qwen2.5-0.5B-Instruct"}
QWEN_TEMPLATES = {"qwen3.5": "qwen3_5_think.jinja", "qwen3.6": "qwen3_6.jinja"}
HUB = {
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct",),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"),
}


def hub_file(repository, name):
    try:
        return Path(hf_hub_download(repository, name, local_files_only=True))
    except LocalEntryNotFoundError:
        try:
            return Path(hf_hub_download(repository, name))
        except OSError:
            pytest.skip(f"{repository}'s tokenizer is not cached, and the hub cannot be reached")


@cache
def load(source):
    if source == "bytes":
        tokenizer = byte_tokenizer()
    elif source == "llama":
        tokenizer = llama_tokenizer(LLAMA_3)
    elif source in TOKENIZERS:
        tokenizer = TOKENIZERS[source]()
    elif source in HUB:
        repository, *others = HUB[source]
        files = [hub_file(repository, name) for name in ("tokenizer.json", "tokenizer_config.json", *others)]
        tokenizer = load_tokenizer(files[0].parent)
    elif source.is_file():
        tokenizer = chatml_tokenizer(source.read_text())
    else:
        tokenizer = load_tokenizer(source)
    return Model(tokenizer, Chat(tokenizer))


@pytest.fixture(scope="session")
def models(request):
    """Looks a model up by name, so that a test skips only if its own model is missing."""
    paths = QWEN | {name: f"templates/{file}" for name, file in QWEN_TEMPLATES.items()}
    return lambda name: load(request.getfixturevalue("data") / "qwen" / paths[name] if name in paths else name)


@pytest.fixture(scope="session", params=["qwen3", "qwen2.5", "smollm", "bytes", "llama"])
def model(request, models):
    return models(request.param)


@pytest.fixture(scope="session")
def qwen3(models):
    return models("qwen3")


@pytest.fixture(scope="session")
def toy(models):
    """Needs no files. Its template knows no tools, and its tags are spelled out byte by byte."""
    return models("llama")
