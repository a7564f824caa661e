"""Outputs that never overwrite one another or the input, and are never left half written."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
        if stream := _standard_stream(path):
            raise OutputError(f"{path}, for {role}, is also {stream}, whose text would spoil it. Name another file.")
    pairs = chain(product((("the input", path) for path in inputs), given), combinations(given, 2))
    for (role, path), (other_role, other) in pairs:
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise OutputError(f"{other}, for {other_role}, is the same file as {role}.")


def _standard_stream(path: Path) -> str | None:
    for descriptor, name in ((1, "standard output"), (2, "standard error")):
        with suppress(OSError):  # The file is new, or the stream is closed.
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return name
    return None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file, so this adds it."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Where to make a file or a folder, which becomes `path` if the block ends well. So `path` is never half made."""
    partial = path.with_name(f".{path.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):  # It has been renamed, or was never made.
            remove(partial)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    with writing(path), atomic_path(path.resolve()) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path` once it is filled."""
    with atomic_path(path) as partial:
        partial.mkdir(parents=True)
        yield partial


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
