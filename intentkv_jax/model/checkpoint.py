"""The stored form of a converted model: the decoder's own weights, as an Orbax checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from intentkv_jax.model.config import ModelConfig
from intentkv_jax.utils.checkpoints import Format, read_arrays

CHECKPOINT = Format("intentkv.json", version=1, remedy="convert the model again")
"""Raise the version when a name, a shape or a row order in `ModelConfig.weights` changes."""


def read_checkpoint(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    CHECKPOINT.read_manifest(folder)
    return read_arrays(folder, {name: weight.shape for name, weight in config.weights.items()})
