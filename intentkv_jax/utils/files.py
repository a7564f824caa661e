"""Outputs that never overwrite one another or the input, and are never left half written."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, combinations, product
from pathlib import Path
from typing import BinaryIO

from intentkv_jax.api.errors import IntentKVError


class OutputError(IntentKVError):
    """An output cannot go where it was asked to."""


def check_outputs(inputs: Iterable[Path], outputs: Mapping[str, Path | None]) -> None:
    """`outputs` are keyed by what a message calls them."""
    given = [(role, path) for role, path in outputs.items() if path]
    for role, path in given:
        if path.exists() and not path.is_file():
            raise OutputError(f"{path}, for {role}, must be a regular file, not a folder, pipe or device.")
        if not path.resolve().parent.is_dir():
            raise OutputError(f"The folder of {path}, for {role}, does not exist.")
        if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
            raise OutputError(f"{path}, for {role}, cannot be written.")
    pairs = chain(product((("the input", path) for path in inputs), given), combinations(given, 2))
    for (role, path), (other_role, other) in pairs:
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise OutputError(f"{other}, for {other_role}, is the same file as {role}.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file, so this adds it."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
