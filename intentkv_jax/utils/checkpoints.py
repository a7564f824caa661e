"""Folders that hold an Orbax checkpoint of named arrays, its checksums, and a manifest with the format's version.

Orbax is slow to import, so only the functions that use it import it.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from intentkv_jax.api.errors import ModelError
from intentkv_jax.utils.checksums import hash_files, read_checksums, verify, write_checksums
from intentkv_jax.utils.files import atomic_path
from intentkv_jax.utils.folders import CHECKSUMS, WEIGHTS
from intentkv_jax.utils.json_files import read_json

GROUP_BYTES = 2**30
"""How much is restored at once: enough to read in parallel, and little beside a large model."""
CHECKSUMS_SINCE = 2
"""The version at which every such format gained its checksums."""


@dataclass(frozen=True)
class Format:
    manifest: str
    version: int
    remedy: str
    """What to do about a folder of a newer version, short of upgrading."""

    def holds(self, folder: Path) -> bool:
        return (folder / self.manifest).exists()

    def write(
        self, folder: Path, arrays: Mapping[str, np.ndarray | jax.Array], beside: Iterable[str] = (), **fields: Any
    ) -> None:
        """`beside` names files in the folder that the checksums are to cover too. A full disk raises OSError.

        The manifest goes last, so a folder that has one is whole.
        """
        from orbax.checkpoint import v1 as ocp

        try:
            ocp.save(folder.resolve() / WEIGHTS, dict(arrays), overwrite=True)
        except ValueError as error:
            if code := re.search(r"os_error_code='(\d+)'", str(error)):  # TensorStore's way to report errno.
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise ModelError(f"Cannot write the checkpoint: {error}") from error
        # Orbax notes the checkpoint's absolute path here, and never reads it. A head is made to be passed on.
        (folder / WEIGHTS / "commit_success.txt").write_text("")
        stored = sorted(path.relative_to(folder).as_posix() for path in (folder / WEIGHTS).rglob("*") if path.is_file())
        manifest = json.dumps({"format_version": self.version, **fields}).encode() + b"\n"
        own = {self.manifest: hashlib.sha256(manifest).hexdigest()}
        write_checksums(folder, hash_files(folder, [*stored, *beside]) | own)
        with atomic_path(folder / self.manifest) as partial:
            partial.write_bytes(manifest)

    def read_manifest(self, folder: Path) -> dict[str, Any]:
        """Verifies every file but the weights, which `read_arrays` verifies."""
        fields = read_json(folder / self.manifest)
        version = fields.get("format_version")
        if type(version) is not int or version < 1:
            raise ModelError(f"{folder / self.manifest} has no valid format_version.")
        if version > self.version:
            raise ModelError(
                f"{folder} has format version {version}, and this IntentKV reads up to {self.version}. "
                f"Upgrade IntentKV, or {self.remedy}."
            )
        if version >= CHECKSUMS_SINCE:
            checksums = {name: value for name, value in read_checksums(folder).items() if not _is_weights(name)}
            if self.manifest not in checksums:  # Its line is the last, so a list that was cut lacks it.
                raise ModelError(f"{folder / CHECKSUMS} is missing, cut short or damaged.")
            verify(folder, {self.manifest: checksums.pop(self.manifest)})
            verify(folder, checksums, "If you changed it on purpose, delete that line.")
        return fields


def read_arrays(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, np.ndarray]]:
    """Each array on the host in its stored dtype, so the devices that saved it do not matter."""
    from orbax.checkpoint import v1 as ocp

    verify(folder, {name: value for name, value in read_checksums(folder).items() if _is_weights(name)})
    path = folder.resolve() / WEIGHTS
    with _reading(path):
        if (stored := ocp.metadata(path).metadata) is None:
            raise ValueError("its index cannot be read.")
        found = {name: tuple(leaf.shape) for name, leaf in stored.items()}
    for name in {**shapes, **found}:
        if found.get(name) != shapes.get(name):
            raise ModelError(
                f"{name} in {folder} is {found.get(name, 'absent')}, "
                f"but by the config it should be {shapes.get(name, 'absent')}."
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


def _is_weights(name: str) -> bool:
    return name.startswith(f"{WEIGHTS}/")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps a failed read in a bare Exception.
        reason = re.split(r" \[\w+=", str(error.__cause__ or error))[0]  # TensorStore appends its whole spec.
        raise ModelError(f"The checkpoint {path} is missing, cut short or damaged: {reason}") from error


def _groups(arrays: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    group: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if group and array.nbytes + sum(held.nbytes for held in group.values()) > GROUP_BYTES:
            yield group
            group = {}
        group[name] = array
    yield group
