"""The stored form of a converted model: the decoder's own weights, as an Orbax checkpoint.

Orbax is slow to import, so only the functions that use it import it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

from intentkv_jax.errors import ModelError
from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.decoder import weight_shapes
from intentkv_jax.model.folder import read_json

FORMAT_VERSION = 1
"""Raise this when a name, a shape or a row order in `weight_shapes` changes."""
MANIFEST = "intentkv.json"
WEIGHTS = "weights"
GROUP_BYTES = 2**30
"""How much is restored at once: enough to read in parallel, and little beside a large model."""


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def write_checkpoint(folder: Path, weights: Mapping[str, Float[np.ndarray | jax.Array, "..."]]) -> None:
    from orbax.checkpoint import v1 as ocp

    try:
        ocp.save(folder.resolve() / WEIGHTS, dict(weights))
    except ValueError as error:  # TensorStore's way to report a full disk.
        raise ModelError(f"Cannot write the checkpoint: {error}") from error
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")


def read_checkpoint(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    """Each weight as a host array in its stored dtype, so the devices that saved it do not matter."""
    _check_version(folder)
    from orbax.checkpoint import v1 as ocp

    path = folder.resolve() / WEIGHTS
    with _reading(path):
        stored = ocp.metadata(path).metadata
        found = {name: tuple(leaf.shape) for name, leaf in stored.items()}
    expected = weight_shapes(config)
    for name in expected | found:
        if found.get(name) != expected.get(name):
            raise ModelError(
                f"{name} in {folder} is {found.get(name, 'absent')}, "
                f"but by the config it should be {expected.get(name, 'absent')}."
            )

    context = ocp.Context()
    context.pytree.loading.partial_load = True
    # Views of one scalar: they tell Orbax the shape and dtype, and to restore to the host.
    wanted = {name: np.broadcast_to(np.zeros((), stored[name].dtype), shape) for name, shape in found.items()}
    for group in _groups(wanted):
        with _reading(path), context:
            arrays = ocp.load(path, group)
        while arrays:
            yield arrays.popitem()


def _check_version(folder: Path) -> None:
    version = read_json(folder / MANIFEST).get("format_version")
    if type(version) is not int or version < 1:
        raise ModelError(f"{folder / MANIFEST} has no valid format_version.")
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format version {version}, and this IntentKV reads up to {FORMAT_VERSION}. "
            "Upgrade IntentKV, or convert the model again."
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps a failed read in a bare Exception.
        reason = str(error.__cause__ or error).partition(" [")[0]  # TensorStore appends its whole spec.
        raise ModelError(f"The checkpoint {path} is missing, cut short or damaged: {reason}") from error


def _groups(arrays: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    group: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if group and array.nbytes + sum(held.nbytes for held in group.values()) > GROUP_BYTES:
            yield group
            group = {}
        group[name] = array
    yield group
