"""From a model's name to a folder: a local one, or a snapshot in the Hugging Face cache."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import are_progress_bars_disabled, validate_repo_id

from intentkv_jax.api.errors import ModelError
from intentkv_jax.model.checkpoint import CHECKPOINT
from intentkv_jax.model.folder import (
    CONFIG,
    GENERATION_CONFIG,
    SHARD_INDEX,
    SINGLE_SHARD,
    TOKENIZER_FILES,
    read_config,
    shard_names,
)
from intentkv_jax.utils.progress import SharedProgress, SilentBar

OPTIONAL_FILES = (GENERATION_CONFIG, *TOKENIZER_FILES)
PARALLEL_DOWNLOADS = 8


def find_model(name_or_folder: str | Path, check: Callable[[Path], object] = read_config) -> Path:
    """The absolute path of the model's folder. A hub model is downloaded once, and then needs no network.

    Before a download, `check` gets the folder with only its config, and raises to refuse the model.
    """
    name, path = str(name_or_folder), Path(name_or_folder).expanduser()
    if not name:
        raise ModelError("The model's name is empty.")
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise ModelError(f"{path} is not a model's folder: it has no {CONFIG}.")
        if CHECKPOINT.holds(path):
            CHECKPOINT.read_manifest(path)  # A damaged config or tokenizer is refused before it can mislead.
        return path.resolve()
    if path.exists():
        raise ModelError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights.")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise ModelError(f"There is no folder {name}, and that is not a hub name like Qwen/Qwen3-8B.") from None
    return _snapshot(name, check)


def _snapshot(name: str, check: Callable[[Path], object]) -> Path:
    """Other programs share the cache, and may have fetched any part of a model."""
    config = huggingface_hub.try_to_load_from_cache(name, CONFIG)
    if isinstance(config, str) and _can_run(folder := Path(config).parent):
        if (missing := _maybe_missing(name, folder)) and _can_ask(name, folder, missing):
            _fetch_optional(name, folder, missing)
        return folder

    if (config := _fetch(name, None, CONFIG)) is None:
        raise ModelError(f"{name} is not a folder, and the hub has no model of that name with a {CONFIG}.")
    check(folder := Path(config).parent)
    _fetch_optional(name, folder, _maybe_missing(name, folder))
    _fetch_weights(name, folder)
    return folder


def _can_run(folder: Path) -> bool:
    has_vocabulary = any((folder / file).is_file() for file in ("tokenizer.json", "merges.txt", "tokenizer.model"))
    return has_vocabulary and all((folder / file).is_file() for file in ("tokenizer_config.json", *shard_names(folder)))


def _maybe_missing(name: str, folder: Path) -> list[str]:
    """The optional files that the cache neither holds nor knows the hub to lack. A snapshot is named by its commit."""
    cached = partial(huggingface_hub.try_to_load_from_cache, name, revision=folder.name)
    missing = [file for file in OPTIONAL_FILES if cached(file) is None]
    with suppress(CachedRepoTreeNotFoundError):  # `hf download` leaves this list.
        listed = {entry.path for entry in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)}
        return [file for file in missing if file in listed]
    return missing


def _can_ask(name: str, folder: Path, missing: list[str]) -> bool:
    """One try, since a download would retry for half a minute at each start of a machine that is offline."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, CONFIG, revision=folder.name))
    except Exception as error:
        # The tokenizer says so when it lacks a file that it needs. Without this one, replies would only be wrong.
        if GENERATION_CONFIG in missing:
            raise ModelError(
                f"The cache has no {GENERATION_CONFIG} of {name}, and the hub cannot be asked: {_reason(error)} "
                f"If the model has none, name its folder instead: {folder}"
            ) from error
        return False
    return True


def _fetch_optional(name: str, folder: Path, files: list[str]) -> None:
    for file, path in zip(files, _in_parallel(partial(_fetch, name, folder.name), files), strict=True):
        if path is None:
            # The client leaves this mark itself, but not for a mirror's plain 404. With it, the hub is asked once.
            mark = folder.parents[1] / ".no_exist" / folder.name / file
            with suppress(OSError):  # The cache may be read-only.
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def _fetch_weights(name: str, folder: Path) -> None:
    look_up = partial(_fetch, name, folder.name, dry_run=True)
    if look_up(SINGLE_SHARD):
        shards = [SINGLE_SHARD]
    else:
        _fetch(name, folder.name, SHARD_INDEX)
        shards = shard_names(folder)

    def require(shard: str, **options: Any) -> Any:
        if (found := _fetch(name, folder.name, shard, **options)) is None:
            raise ModelError(f"{name} has no {shard} on the hub. Only safetensors weights can be read.")
        return found

    total = sum(plan.file_size for plan in _in_parallel(partial(require, dry_run=True), shards) if plan.will_download)
    hidden = not total or are_progress_bars_disabled()
    with SharedProgress(desc=f"Downloading {name}", total=total, unit="B", unit_scale=True, disable=hidden) as bar:
        _in_parallel(lambda shard: require(shard, tqdm_class=bar.part()), shards)


def _in_parallel[T](function: Callable[[str], T], files: Sequence[str]) -> list[T]:
    """A failure lets the other files finish. Ctrl-C does not wait for them, as it would with `concurrent.futures`."""
    with ThreadPool(PARALLEL_DOWNLOADS) as threads:
        return threads.map(function, files, chunksize=1)


def _fetch(name: str, revision: str | None, file: str, tqdm_class: Any = SilentBar, **options: Any) -> Any:
    """None means that the hub says there is no such file. Any other failure is an error."""
    try:
        return huggingface_hub.hf_hub_download(name, file, revision=revision, tqdm_class=tqdm_class, **options)
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client's HTTP and transfer libraries share no base class.
        if isinstance(cause := _cause(error), HfHubHTTPError) and cause.response.status_code == 404:
            return None
        reason = _reason(error)
        if revision is None:  # Nothing has shown yet that the name is a hub model's, and not a mistyped path.
            raise ModelError(f"{name} is not a folder, and its {file} cannot be downloaded: {reason}") from error
        raise ModelError(f"Cannot download {file} of {name} (finished files are kept): {reason}") from error


def _cause(error: Exception) -> BaseException:
    """The client reports a mirror's plain 404, and a 403, as a cache miss that the real error caused."""
    return error if isinstance(error, HfHubHTTPError) else error.__cause__ or error


def _reason(error: Exception) -> str:
    return " ".join(str(_cause(error)).split()).removesuffix(".") + "."
