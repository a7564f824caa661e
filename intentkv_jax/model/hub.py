"""From a model's name to a folder: a local one, or a snapshot in the Hugging Face cache."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.folder import (
    CONFIG,
    GENERATION_CONFIG,
    SHARD_INDEX,
    SINGLE_SHARD,
    TOKENIZER_FILES,
    read_config,
    shard_names,
)


def find_model(name_or_folder: str | Path) -> Path:
    """The absolute path of the model's folder. A hub model is downloaded once, and then needs no network."""
    name, path = str(name_or_folder), Path(name_or_folder).expanduser()
    if not name:
        raise ModelError("The model's name is empty.")
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise ModelError(f"{path} is not a model's folder: it has no {CONFIG}.")
        return path.resolve()
    if path.exists():
        raise ModelError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights.")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise ModelError(f"There is no folder {name}, and that is not a hub name like Qwen/Qwen3-8B.") from None
    return _cached(name) or _download(name)


def _cached(name: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(name, CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # Other programs share the cache, and may have fetched only the tokenizer or only the weights.
    has_vocabulary = any((folder / file).is_file() for file in ("tokenizer.json", "merges.txt", "tokenizer.model"))
    needed = ("tokenizer_config.json", *shard_names(folder))
    return folder if has_vocabulary and all((folder / file).is_file() for file in needed) else None


def _download(name: str) -> Path:
    config = _fetch(name, CONFIG, revision=None)
    if config is None:
        raise ModelError(f"{name} is not a folder, and the hub has no model of that name with a {CONFIG}.")
    folder = config.parent
    read_config(folder)  # Refuses an unsupported model before its weights are paid for.

    # A snapshot is named by its commit. The weights come last, so that they mark it as complete.
    revision = folder.name
    for file in (GENERATION_CONFIG, *TOKENIZER_FILES):
        _fetch(name, file, revision)
    if _fetch(name, SINGLE_SHARD, revision) is None:
        _fetch(name, SHARD_INDEX, revision)
        for shard in shard_names(folder):
            if _fetch(name, shard, revision) is None:
                raise ModelError(f"{name} has no {shard} on the hub. Only safetensors weights can be read.")
    return folder


def _fetch(name: str, file: str, revision: str | None) -> Path | None:
    """None means that the hub says there is no such file. Any other failure is an error."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client's HTTP and transfer libraries share no base class.
        # The client reports a mirror's plain 404, and a 403, as a cache miss that the real error caused.
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
            return None
        reason = " ".join(str(cause).split())
        if revision is None:  # Nothing has shown yet that the name is a hub model's, and not a mistyped path.
            raise ModelError(f"{name} is not a folder, and its {file} cannot be downloaded: {reason}") from error
        raise ModelError(f"Cannot download {file} of {name} (finished files are kept): {reason}") from error
