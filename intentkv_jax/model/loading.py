"""Loads a decoder from either kind of folder, and converts one kind to the other."""

from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.checkpoint import CHECKPOINT, read_checkpoint, write_checkpoint
from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.decoder import Decoder
from intentkv_jax.model.folder import read_config
from intentkv_jax.model.hub import find_model
from intentkv_jax.model.shards import place
from intentkv_jax.model.split import TensorSplit
from intentkv_jax.model.weights import read_safetensors
from intentkv_jax.utils.files import new_folder

DTYPES = ("bfloat16", "float16", "float32")


def load_decoder(folder: str | Path, config: ModelConfig, dtype: DTypeLike, devices: int = 1) -> Decoder:
    """Put the folder's weights on the devices, one at a time, from safetensors or from a converted checkpoint."""
    dtype, split = _float_dtype(dtype), TensorSplit.over(config, devices)
    weights: dict[str, jax.Array] = {}
    previous = None
    for name, stored in _read_weights(Path(folder).resolve(), config):
        # One transfer overlaps the next read. Any more would pile up in host memory.
        jax.block_until_ready(previous)
        previous = weights[name] = place(split, name, stored).astype(config.weights[name].dtype_in(dtype))
    return Decoder.from_weights(split, jax.block_until_ready(weights))


def convert(name_or_folder: str | Path, out: str | Path, dtype: DTypeLike | None = None) -> Path:
    """Write the model to the folder `out` as an Orbax checkpoint, in `dtype` or else as it is stored."""
    dtype = None if dtype is None else _float_dtype(dtype)
    out = Path(out).expanduser().resolve()
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} already exists and is not an empty folder. Choose another, or remove it.")
        source = find_model(name_or_folder)
        config = read_config(source)
        weights = {
            name: stored if dtype is None else stored.astype(config.weights[name].dtype_in(dtype), copy=False)
            for name, stored in _read_weights(source, config)
        }
        with new_folder(out) as partial:
            write_checkpoint(partial, weights, source)
    except OSError as error:
        raise ModelError(f"Cannot write {out}: {error}.") from error
    return out


def _read_weights(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    return read_checkpoint(folder, config) if CHECKPOINT.holds(folder) else read_safetensors(folder, config)


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    if (dtype if isinstance(dtype, str) else jnp.dtype(dtype).name) not in DTYPES:
        raise ModelError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return jnp.dtype(dtype)
