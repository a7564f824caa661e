"""Where models, heads and caches lie on disk. This module imports no jax."""

import os
from pathlib import Path

HEAD_MANIFEST, CONVERTED_MANIFEST = "head.json", "intentkv.json"
WEIGHTS, CHECKSUMS = "weights", "SHA256SUMS"
# Named, since a trainer's logs or a run's output may be in the folder too.
MAIN_MODEL_FILES = (
    *("config.json", "generation_config.json", "tokenizer*", "chat_template.*"),
    *("*.safetensors", f"{WEIGHTS}/**/*"),
)
_MODEL_FILES = (
    *MAIN_MODEL_FILES,
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json", "additional_chat_templates/*"),
)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "intentkv"


def locate_model(model: str) -> str:
    """A folder's absolute path, or else the name as it was given."""
    return str(folder.resolve()) if (folder := Path(model).expanduser()).is_dir() else model


def model_files(folder: Path, patterns: tuple[str, ...] = _MODEL_FILES) -> list[Path]:
    """Those that decide the model's replies. Stored digests depend on this choice and this order."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def head_files(head: str | None) -> list[Path]:
    """The manifest, then the head's other files. Nothing, if `head` is not a head's folder."""
    if not (head and (manifest := Path(head).expanduser() / HEAD_MANIFEST).is_file()):
        return []
    return [manifest, *filter(Path.is_file, (manifest.parent / CHECKSUMS, *(manifest.parent / WEIGHTS).rglob("*")))]
