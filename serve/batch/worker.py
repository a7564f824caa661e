"""One engine in a process of a cluster. Its machine need not have the driver's files, other than the model."""

import socket
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from intentkv_jax.api.settings import Settings
from intentkv_jax.api.stats import Stats
from intentkv_jax.utils.checksums import digest_model
from intentkv_jax.utils.command import configure_logging
from intentkv_jax.utils.folders import head_files, locate_model
from serve.batch.report import describe_engine
from serve.batch.runner import LineRunner, Result
from serve.batch.source import Line
from serve.loading import load_engine


@dataclass(frozen=True)
class EngineSpec:
    """All that a worker needs to start its engine."""

    name: str
    location: str
    settings: Settings
    head_files: dict[Path, bytes]

    @classmethod
    def pack(cls, model: str, settings: Settings) -> Self:
        paths = head_files(settings.head)
        files = {path.relative_to(paths[0].parent): path.read_bytes() for path in paths}
        return cls(model, locate_model(model), settings, files)


@dataclass(frozen=True)
class Loaded:
    description: dict[str, Any]
    weights: str


@dataclass(frozen=True)
class Results:
    results: dict[int, Result]
    """By line number."""
    stats: Stats


class ClusterWorker:
    def host(self) -> str:
        return socket.gethostname()

    def load(self, spec: EngineSpec) -> Loaded:
        configure_logging()
        with tempfile.TemporaryDirectory() as folder:
            for name, content in spec.head_files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            settings = replace(spec.settings, head=folder) if spec.head_files else spec.settings
            self._engine = engine = load_engine(spec.location, settings)
        # Replies and the report name what the user gave, and not where this machine found it.
        engine.name, engine.settings = spec.name, replace(engine.settings, head=spec.settings.head)
        self._results: dict[int, Result] = {}
        self._runner = LineRunner(engine, self._record)
        return Loaded(describe_engine(engine), _digest(spec.location))

    def exchange(self, lines: list[Line], wait: bool) -> Results:
        """Take new lines, and hand back those that have finished: at least one, with `wait`."""
        runner = self._runner
        for line in lines:
            runner.submit(line)
        runner.collect(down_to=runner.in_flight)
        while wait and runner.in_flight and not self._results:
            runner.collect(down_to=runner.in_flight - 1)
        results, self._results = self._results, {}
        return Results(results, self._engine.stats())

    def _record(self, line: Line, result: Result) -> None:
        self._results[line.number] = result


def _digest(model: str) -> str:
    from intentkv_jax.model import find_model  # It imports jax, which the driver does without.

    return digest_model(find_model(model))
