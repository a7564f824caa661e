"""JSON from outside: a text, a model's file, or the lines of a JSONL file in flat memory."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from intentkv_jax.api.errors import IntentKVError, ModelError


class JsonError(IntentKVError):
    """A text cannot be read as JSON."""


def parse_json(text: str | bytes, subject: str, if_several: str = "") -> Any:
    """An error's message begins with `subject`. `if_several` is advice for a text that has more than one value."""
    try:
        return json.loads(text.decode("utf-8-sig") if isinstance(text, bytes) else text)
    except UnicodeDecodeError as error:
        raise JsonError(f"{subject} is not UTF-8, at byte {error.start + 1}.") from error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        advice = if_several if error.msg == "Extra data" else ""
        raise JsonError(f"{subject} is not JSON. {error.msg}: {line}column {error.colno}. {advice}".strip()) from error
    except ValueError as error:
        raise JsonError(f"{subject} has a number with too many digits.") from error
    except RecursionError as error:
        raise JsonError(f"{subject} is nested too deeply.") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a config or a manifest."""
    try:
        content = parse_json(path.read_bytes(), str(path))
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except JsonError as error:
        raise ModelError(str(error)) from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def numbered_lines(file: BinaryIO, limit: int) -> Iterator[tuple[int, int, bytes]]:
    """Number, offset and bytes of each line that is not blank.

    A line of over `limit` bytes is cut just past the limit, and never held whole.
    """
    number, offset, at_start = 0, 0, True
    while raw := file.readline(limit + 1):
        if at_start:
            number += 1
            if len(raw) > limit or raw.removeprefix(codecs.BOM_UTF8).strip():
                yield number, offset, raw
        offset += len(raw)
        at_start = raw.endswith(b"\n")
