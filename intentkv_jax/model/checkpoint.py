"""The stored form of a converted model: the decoder's own weights, as an Orbax checkpoint."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float

from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.folder import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from intentkv_jax.utils.checkpoints import Format, read_arrays
from intentkv_jax.utils.folders import CONVERTED_MANIFEST

CHECKPOINT = Format(CONVERTED_MANIFEST, version=2, remedy="convert the model again")
"""Raise the version when a name, a shape or a row order in `ModelConfig.weights` changes."""


def write_checkpoint(folder: Path, weights: Mapping[str, Float[np.ndarray, "..."]], source: Path) -> None:
    """The configs and the tokenizer are copied from the model's folder `source`."""
    copies = [file for file in (*TOKENIZER_FILES, GENERATION_CONFIG, CONFIG) if (source / file).is_file()]
    for file in copies:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / file, folder / file)
    CHECKPOINT.write(folder, weights, beside=copies)


def read_checkpoint(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    CHECKPOINT.read_manifest(folder)
    return read_arrays(folder, {name: weight.shape for name, weight in config.weights.items()})
