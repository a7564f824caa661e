"""Outputs that never overwrite one another or the input, and are never left half written."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import BinaryIO

from train.evaluation.errors import EvaluationError


def check_outputs(source: Path, outputs: Mapping[str, Path | None]) -> None:
    """`outputs` are keyed by their flags."""
    given = {flag: path for flag, path in outputs.items() if path}
    for flag, path in given.items():
        if path.exists() and not path.is_file():
            raise EvaluationError(f"{flag} {path} must be a regular file, not a folder, pipe or device.")
        if not path.resolve().parent.is_dir():
            raise EvaluationError(f"The folder of {flag} {path} does not exist.")
    for (role, path), (flag, other) in combinations({"the input": source, **given}.items(), 2):
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise EvaluationError(f"{flag} {other} is the same file as {role}.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
