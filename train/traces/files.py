"""Files and folders of traces."""

import os
from collections.abc import Iterator
from pathlib import Path

from intentkv_jax.api.session import Session
from intentkv_jax.utils.json_files import numbered_lines, parse_json
from train.traces.codex import join_rollouts
from train.traces.errors import TraceError, located, warn_of_empty_run
from train.traces.formats import read_session
from train.traces.values import Record

MAX_LINE_BYTES = 32 * 2**20
MAX_JSON_BYTES = 2**30
DOCUMENTS = (".json", ".traj")
"""Files that hold one JSON value. Any other holds one a line."""


def read_traces(path: str | os.PathLike[str]) -> Iterator[Session]:
    """The sessions in a file, or in the .json, .jsonl and .traj files under a folder, in the order of their paths."""
    path = Path(path)
    empty = True
    for file in trace_files(path):
        for place, default_id, record in join_rollouts(_records(file)):
            with located(place):
                session = read_session(record, default_id)
            if session is None:
                warn_of_empty_run(place)
            else:
                empty = False
                yield session
    if empty:
        raise TraceError(f"{path} holds no sessions.")


def trace_files(path: Path) -> list[Path]:
    """The files that `read_traces` reads."""
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in (*DOCUMENTS, ".jsonl")
        and not file.is_dir()
        # Notebook checkpoints and macOS's ._ files carry the same endings.
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    # SWE-agent keeps a run's patches beside its trajectories.
    has_trajectories = any(".traj" in file.suffixes for file in files)
    return [file for file in files if not (has_trajectories and file.name == "preds.json")]


def _records(path: Path) -> Iterator[Record]:
    try:
        yield from _document(path) if path.suffix.lower() in DOCUMENTS else _lines(path)
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from error


def _lines(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        for number, _, raw in numbered_lines(file, MAX_LINE_BYTES):
            place = f"{path}, line {number}"
            if len(raw) > MAX_LINE_BYTES:
                raise TraceError(f"{place}: the line is over {MAX_LINE_BYTES // 2**20} MiB.")
            if raw.strip() in (b"[", b"{"):
                raise TraceError(f"{place}: a file with JSON that spans lines must be named .json.")
            with located(place):
                record = parse_json(raw.rstrip(), "the line")
            yield Record(place, f"{path.stem}-{number}", record)


def _document(path: Path) -> Iterator[Record]:
    with located(str(path)):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise TraceError(f"the file is over {MAX_JSON_BYTES // 2**30} GiB: write it as .jsonl, which streams.")
        value = parse_json(path.read_bytes(), "the file", "A file with one session a line must be named .jsonl.")
    if isinstance(value, list):
        for index, record in enumerate(value):
            yield Record(f"{path}, index {index}", f"{path.stem}-{index}", record)
    else:
        yield Record(str(path), path.stem, value)
