"""The folder of a training run. It holds the work until the head is written, so that a killed run resumes."""

import fcntl
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from intentkv_jax.api.errors import IntentKVError, ModelError
from intentkv_jax.calibration.fit import Progress
from intentkv_jax.policies.retention_head import HEAD, RetentionHead, save_head
from intentkv_jax.utils.checkpoints import Format, read_arrays
from intentkv_jax.utils.files import OutputError, new_folder, remove, replacing, writing
from intentkv_jax.utils.json_files import read_json
from intentkv_jax.utils.npz import read_npz

WORK, RUN = "unfinished", "run.json"
EPOCH = Format("epoch.json", version=2, remedy="train into another folder")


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
        path = self.paths[index]
        try:
            return self.kind(**read_npz(path))
        except (TypeError, ValueError) as error:
            raise TrainingError(f"{path} is cut short or damaged. Delete it, and it will be made again.") from error


def check_output(out: Path, data: list[Path]) -> None:
    if any(out.resolve().is_relative_to(entry.resolve()) for entry in data):
        raise TrainingError(f"{out} lies inside the training data. Choose another folder.")
    if (out / WORK / RUN).exists():
        return
    if HEAD.holds(out):
        raise TrainingError(f"{out} already holds a head. Choose another folder, or remove it.")
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - set(out.glob(f".{WORK}.partial-*"))):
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
            with writing(folder), new_folder(folder) as draft:
                (draft / RUN).write_text(json.dumps(run))
        began = read_json(folder / RUN)
        if began.get("format_version") == 1:  # It knows the model by its fingerprint alone.
            began |= {"format_version": EPOCH.version, "weights": run["weights"]}
        if changed := [name for name in run if began.get(name) != run[name]]:
            raise TrainingError(
                f"{out} holds an unfinished run with other {', '.join(changed)}. Choose another folder."
            )
        with (folder / RUN).open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TrainingError(f"Another run is training into {out}.") from None
            remove(*folder.glob(".*.partial-*"), *out.glob(".*.partial-*"))  # What a kill left half written.
            try:
                yield (workspace := cls(folder))
            except (OutputError, KeyboardInterrupt) as stop:
                stop.add_note("The finished sessions and epochs are saved: run the command again to resume.")
                raise
            workspace.discard()

    def discard(self) -> None:
        """The run's record goes last, so that a run killed here is still known for one."""
        remove(*(path for path in self._folder.iterdir() if path.name != RUN))
        remove(self._folder.rename(self._folder.with_name(f".{WORK}.partial-done")))

    def has_examples(self, index: int) -> bool:
        return self._session(index).exists()

    def add(self, index: int, examples: Any) -> None:
        """A session that gives no examples gets an empty file, so that it is not run again."""
        with replacing(self._session(index)) as file:
            if examples:
                np.savez(file, **examples._asdict())

    def examples(self, sessions: int) -> list[Path]:
        return [path for path in map(self._session, range(sessions)) if path.stat().st_size]

    def _session(self, index: int) -> Path:
        return self._folder / f"session-{index}.npz"

    def save(self, progress: Progress) -> None:
        with writing(epoch := self._folder / f"epoch-{progress.epoch}"), new_folder(epoch) as folder:
            EPOCH.write(folder, jax.device_get(_named(progress)))
        remove(*(path for path in self._folder.glob("epoch-*") if path != epoch))

    def latest(self, start: Progress) -> Progress:
        epoch = max((int(path.name.removeprefix("epoch-")) for path in self._folder.glob("epoch-*")), default=0)
        if not epoch:
            return start
        folder, shapes = self._folder / f"epoch-{epoch}", {name: leaf.shape for name, leaf in _named(start).items()}
        try:
            EPOCH.read_manifest(folder)
            arrays = dict(read_arrays(folder, shapes))
        except ModelError as error:
            error.add_note(f"Delete {folder} to run the epochs again.")
            raise
        leaves = jax.device_put([arrays[name] for name in shapes])
        return Progress(epoch, *jax.tree.unflatten(jax.tree.structure(start[1:]), leaves))

    def finish(self, head: RetentionHead) -> None:
        with writing(out := self._folder.parent):
            save_head(head, out)


def _named(progress: Progress) -> dict[str, jax.Array]:
    return {
        f"{part}.{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf
        for part, tree in (("params", progress.params), ("optimizer", progress.optimizer))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
