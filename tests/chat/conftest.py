from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks.byte_tokenizer import byte_tokenizer
from intentkv_jax.chat import Chat
from intentkv_jax.chat.loading import load_tokenizer
from tests.chat.helpers import LLAMA_3, Model, llama_tokenizer

QWEN = {"qwen3": "Qwen3-8B", "qwen2.5": "Qwen2.5-0.5B-Instruct"}


def smollm_file(name):
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return Path(hf_hub_download(repository, name, local_files_only=True))
    except LocalEntryNotFoundError:
        try:
            return Path(hf_hub_download(repository, name))
        except OSError:
            pytest.skip("SmolLM2's tokenizer is not cached, and the hub cannot be reached")


@cache
def load(source):
    if source == "bytes":
        tokenizer = byte_tokenizer()
    elif source == "llama":
        tokenizer = llama_tokenizer(LLAMA_3)
    elif source == "smollm":
        smollm_file("tokenizer.json")
        tokenizer = load_tokenizer(smollm_file("tokenizer_config.json").parent)
    else:
        tokenizer = load_tokenizer(source)
    return Model(tokenizer, Chat(tokenizer))


@pytest.fixture(scope="session")
def models(request):
    """Looks a model up by name, so that a test skips only if its own model is missing."""
    return lambda name: load(request.getfixturevalue("data") / "qwen" / QWEN[name] if name in QWEN else name)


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
