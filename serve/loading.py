"""Starting an engine."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from intentkv_jax.api.settings import Settings

if TYPE_CHECKING:
    from intentkv_jax.engine import Engine


def load_engine(model: str, settings: Settings) -> "Engine":
    # Importing jax takes seconds, which --help and a refused command should not wait for.
    from intentkv_jax.engine import Engine

    return Engine.from_pretrained(model, **asdict(settings))
