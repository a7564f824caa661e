"""Where models, heads and caches lie on disk. This module imports no jax."""

import os
from pathlib import Path

HEAD_MANIFEST, WEIGHTS = "head.json", "weights"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "intentkv"


def locate_model(model: str) -> str:
    """A folder's absolute path, or else the name as it was given."""
    return str(folder.resolve()) if (folder := Path(model).expanduser()).is_dir() else model


def head_files(head: str | None) -> list[Path]:
    """The manifest, then the weights' files. Nothing, if `head` is not a head's folder."""
    if not (head and (manifest := Path(head).expanduser() / HEAD_MANIFEST).is_file()):
        return []
    return [manifest, *filter(Path.is_file, (manifest.parent / WEIGHTS).rglob("*"))]
