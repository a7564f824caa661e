import json

import pytest

from tests.tiny import write_tiny_model
from train.residual import main
from train.traces.generated import generate_session


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def train(tiny, tmp_path):
    """Runs the command on one device. A flag given here overrides the fixture's own."""
    traces = tmp_path / "traces.jsonl"
    traces.write_text("\n".join(json.dumps(vars(generate_session(seed, events=1))) for seed in range(5)))
    flags = ["--model", tiny, "--data", traces, "--max-tokens", 2048, "--short-system", "--devices", 1]
    return lambda out, *more: main([*map(str, flags), "--out", str(tmp_path / out), *more])
