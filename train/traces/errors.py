"""The error for a trace that cannot be used, and the warning for one that is skipped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from intentkv_jax.api.errors import IntentKVError, RequestError
from intentkv_jax.utils.json_files import JsonError


class TraceError(IntentKVError):
    """A trace cannot be read or rendered."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of the cause of any refusal."""
    try:
        yield
    except (JsonError, RequestError, TraceError) as error:
        raise TraceError(f"{place}: {error}") from error


def warn_of_empty_run(place: str) -> None:
    logging.getLogger("intentkv").warning("%s: skipped, since this run recorded no messages.", place)
