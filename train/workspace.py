"""The folder of a training run. It holds the work until the head is written, so that a killed run resumes."""

import fcntl
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from intentkv_jax.errors import IntentKVError
from intentkv_jax.heads.fit import Progress
from intentkv_jax.heads.head import HEAD
from intentkv_jax.stored import Format, new_folder, read_arrays, read_json
from train.files import replacing

WORK = "unfinished"
EPOCH = Format("epoch.json", version=1, remedy="train into another folder")


class TrainingError(IntentKVError):
    """A training run cannot start or go on."""


@dataclass(frozen=True)
class Stored[T](Sequence[T]):
    """Examples that load on access."""

    kind: Callable[..., T]
    paths: list[Path]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        with np.load(self.paths[index]) as arrays:
            return self.kind(**arrays)


def check_output(out: Path, data: list[Path]) -> None:
    if any(out.resolve().is_relative_to(entry.resolve()) for entry in data):
        raise TrainingError(f"{out} lies inside the training data. Choose another folder.")
    if HEAD.holds(out):
        raise TrainingError(f"{out} already holds a head. Choose another folder, or remove it.")
    if out.exists() and not (out / WORK).is_dir() and (not out.is_dir() or any(out.iterdir())):
        raise TrainingError(f"{out} exists, and is neither empty nor a training run to resume.")


class Workspace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    @contextmanager
    def open(cls, out: Path, run: dict[str, Any]) -> Iterator["Workspace"]:
        """`run` is all that the result depends on. The work is deleted once the block ends without an error."""
        folder, run = out.resolve() / WORK, {"format_version": EPOCH.version, **run}
        if not folder.exists():
            with new_folder(folder) as draft:
                (draft / "run.json").write_text(json.dumps(run))
        began = read_json(folder / "run.json")
        if changed := [name for name in run if began.get(name) != run[name]]:
            raise TrainingError(
                f"{out} holds an unfinished run with other {', '.join(changed)}. Choose another folder."
            )
        with (folder / "run.json").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TrainingError(f"Another run is training into {out}.") from None
            yield (workspace := cls(folder))
            workspace.discard()

    def discard(self) -> None:
        shutil.rmtree(self._folder)

    def examples(self, index: int, make: Callable[[], Any]) -> Path | None:
        """The file of a session's examples, made unless an earlier run did. None if the session gives none."""
        path = self._folder / f"session-{index}.npz"
        if not path.exists():
            examples = make()
            with replacing(path) as file:
                if examples:
                    np.savez(file, **examples._asdict())
        return path if path.stat().st_size else None

    def save(self, progress: Progress) -> None:
        leaves = jax.device_get(jax.tree.leaves(progress[1:]))
        with new_folder(self._folder / f"epoch-{progress.epoch}") as folder:
            EPOCH.write(folder, {f"leaf{index}": np.asarray(leaf) for index, leaf in enumerate(leaves)})
        shutil.rmtree(self._folder / f"epoch-{progress.epoch - 1}", ignore_errors=True)

    def latest(self, start: Progress) -> Progress:
        epoch = max((int(path.name.removeprefix("epoch-")) for path in self._folder.glob("epoch-*")), default=0)
        if not epoch:
            return start
        leaves, tree = jax.tree.flatten(start[1:])
        shapes = {f"leaf{index}": leaf.shape for index, leaf in enumerate(leaves)}
        arrays = dict(read_arrays(self._folder / f"epoch-{epoch}", shapes))
        return Progress(epoch, *jax.tree.unflatten(tree, jax.device_put([arrays[name] for name in shapes])))
