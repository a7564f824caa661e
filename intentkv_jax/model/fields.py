"""The values of a Hugging Face config, checked as they are read."""

import math
from collections.abc import Mapping
from typing import Any

from intentkv_jax.api.errors import ModelError


class Fields(dict[str, Any]):
    """Later mappings override earlier ones. A null counts as absent."""

    def __init__(self, *mappings: Mapping[str, Any]) -> None:
        super().__init__({key: value for fields in mappings for key, value in fields.items() if value is not None})

    def section(self, key: str) -> "Fields":
        if not isinstance(section := self.get(key, {}), Mapping):
            raise ModelError(f"{key} must be an object, not {section!r}.")
        return Fields(section)

    def entries(self, key: str) -> list[Any]:
        if not isinstance(entries := self.get(key, []), list | tuple):
            raise ModelError(f"{key} must be a list, not {entries!r}.")
        return list(entries)

    def of_layer(self, key: str, layer: int, default: Any) -> Any:
        """A layer's entry in a list that has one for each layer."""
        entries, layers = self.entries(key), self.count("num_hidden_layers")
        if 0 < len(entries) < layers:
            raise ModelError(f"{key} has {len(entries)} entries, and the model has {layers} layers.")
        return entries[layer] if entries else default

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise ModelError(f"The model's config has no {key}.")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ModelError(f"{key} must be a positive number, not {value!r}.")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        if not (value := self.number(key, default)).is_integer():
            raise ModelError(f"{key} must be a whole number, not {value!r}.")
        return int(value)
