"""Reading JSON within stated limits of size and nesting."""

import json
from typing import Any

from intentkv_jax.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"The request is over {MAX_BODY_BYTES // 2**20} MiB.", code="request_too_large")


def load_json(raw: bytes) -> dict[str, Any]:
    check_size(len(raw))
    try:
        value = json.loads(raw.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise RequestError(f"Not UTF-8, at byte {error.start + 1}.", code="invalid_json") from None
    except json.JSONDecodeError as error:
        raise RequestError(f"Not JSON. {error.msg}: column {error.pos + 1}.", code="invalid_json") from None
    except ValueError:
        raise RequestError("A number has too many digits.", code="invalid_json") from None
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None
    if not isinstance(value, dict):
        raise RequestError(f"A request must be a JSON object, not {value!r:.60}.")
    return value


def check_values(body: dict[str, Any]) -> None:
    """Hold the whole body to the limits that the engine sets for messages: depth, count and valid values."""
    from intentkv_jax.chat.values import Copier  # Its package is slow to import, for --help.

    copier = Copier()
    for name, value in body.items():
        copier.copy(value, copier.copy(name, "body"))
