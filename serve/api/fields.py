"""Reading the fields of one JSON object, so that none is dropped unnoticed."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from intentkv_jax.api.errors import RequestError

_NOUNS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}


class Fields:
    """Take each field that is honoured; `finish` refuses what is left. Null means unset."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(f"{path} must be an object, not {value!r:.60}.", param=path)
        self._left = {name: _plain(item) for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if kinds and type(value) not in kinds:
            raise self.error(name, f"must be {' or '.join(_NOUNS[kind] for kind in kinds)}, not {value!r:.60}")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise self.error(name, "is required")
        return self.take(name, *kinds)

    def count(self, name: str, low: int, high: int) -> int | None:
        value = self.take(name, int)
        if value is not None and not low <= value <= high:
            raise self.error(name, f"must be from {low} to {high}, not {value!r:.60}")
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self.take(name, default={}), self._prefix + name)

    def take_all(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._left.pop(name) for name in names if name in self._left}

    def finish(self, neutral: Mapping[str, Any] | None = None) -> None:
        """Refuse every field not taken, unless it has the value in `neutral`, which asks for nothing."""
        for name, value in self._left.items():
            allowed = (neutral or {}).get(name)
            if value != allowed:
                fix = "" if allowed is None else f", or set it to {json.dumps(allowed)}"
                raise self.error(name, f"is not supported: remove it{fix}", code="unsupported_parameter")

    def error(self, name: str, problem: str, code: str = "invalid_request") -> RequestError:
        param = f"{self._prefix}{name:.60}"
        return RequestError(f"{param} {problem}.", code=code, param=param)


def _plain(value: Any) -> Any:
    """JSON has one kind of number, and pandas writes 100 as 100.0 in a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
