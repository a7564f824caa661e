"""The error that stops a whole batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from intentkv_jax.errors import IntentKVError


class BatchError(IntentKVError):
    """The input, the output, the report or the cluster cannot be used."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise BatchError(f"Cannot write {path}: {error.strerror}.") from error
