import argparse
import subprocess
import sys

import pytest

from intentkv_jax.api.settings import Settings
from serve.cli import main
from serve.cli.options import add_engine_flags, parse_size, settings_from
from tests.serve.helpers import ROOT

WEB = {"fastapi", "starlette", "uvicorn", "pydantic"}


@pytest.mark.parametrize(
    ("text", "size"),
    [("55GB", 55 * 10**9), ("512MiB", 2**29), ("1.5 gib", 3 * 2**29), ("2G", 2 * 10**9), ("4096", 4096)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_flags_default_to_the_settings():
    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    assert settings_from(parser.parse_args(["--model", "m"])) == Settings()
    flags = ["--model", "m", "--kv-memory", "1kB", "--yarn-factor", "4", "--yarn-original-length", "32768"]
    expected = Settings(kv_memory=1000, yarn_factor=4, yarn_original_length=32768)
    assert settings_from(parser.parse_args(flags)) == expected


@pytest.mark.parametrize("flags", [["--kv-memory", "lots"], ["--policy", "best"], ["--colour"]])
def test_a_bad_flag_takes_one_line(batch, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        batch(*flags)
    (message,) = capsys.readouterr().err.splitlines()
    assert flags[0] in message


def test_a_missing_input_takes_one_line(batch, output, capsys):
    assert batch() == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "requests.jsonl does not exist" in message
    assert not output.exists()


def test_convert_refuses_a_folder_in_use(tiny_model, capsys):
    assert main(["convert", tiny_model, "-o", tiny_model]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "already exists" in message


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "serve.batch", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "intentkv batch" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "serve.cli" in imported
    assert not imported & {"jax", "numpy", "transformers", "ray", *WEB}


def test_only_the_server_imports_a_web_framework():
    modules = "intentkv_jax.engine, pallas_kernels, serve.cli, benchmarks.research"
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    imported = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    assert "jax" in imported
    assert not WEB.intersection(imported)
