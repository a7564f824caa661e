"""Trains a head on recorded sessions: first their examples, from the frozen model, then the epochs."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from intentkv_jax.chat import Chat
from intentkv_jax.device import sizing
from intentkv_jax.device.programs import enable_compile_cache
from intentkv_jax.heads.examples import ROWS, Examples, make_examples
from intentkv_jax.heads.fit import PerHeadRecipe, Recipe
from intentkv_jax.heads.head import Head, fingerprint, initial_params, save_head
from intentkv_jax.heads.observer import Observer
from intentkv_jax.model import find_model, load_decoder, read_config
from pallas_kernels import Backend
from train.paper_recipe import PaperRecipe, Turns, make_turns
from train.progress import progress
from train.traces import Session, read_traces, render, trace_files
from train.workspace import Stored, TrainingError, Workspace, check_output

log = logging.getLogger("intentkv")

VALIDATION_EVERY = 10
SHORT_SYSTEM = 500
"""In characters."""
EXAMPLE_BYTES, FEWEST_ROWS = 2**35, 16
"""With many sessions, each gives fewer rows, so that the default head's examples take about this much disk."""


@dataclass(frozen=True, kw_only=True)
class Options:
    policy: str
    dtype: str
    max_tokens: int
    sessions: int | None
    every: int
    short_system: bool


def train(model: str, data: list[Path], out: Path, options: Options) -> None:
    check_output(out, data)
    # Reading everything first finds a bad trace before any time is spent.
    count = sum(1 for _ in _sessions(data, options))
    folder = find_model(model)
    config, chat = read_config(folder), Chat.from_folder(folder)
    sizing.claim_gpu_memory()
    enable_compile_cache()
    decoder = load_decoder(folder, config, sizing.choose_dtype(options.dtype))
    is_paper, length = options.policy == "paper", min(options.max_tokens, config.context_length)
    observer = Observer(decoder, length, Backend.choose(), page_size=1 if is_paper else 16)

    row_bytes = 2 * config.num_layers * config.hidden_size
    rows = min(max(EXAMPLE_BYTES // row_bytes // max(count, 1), FEWEST_ROWS), ROWS)

    def make(session: Session) -> Any:
        rendered = render(chat, session, length)
        if is_paper:
            return make_turns(observer, rendered, chat)
        return make_examples(observer, rendered.tokens, rendered.layout, rows)

    run = {"model": fingerprint(decoder), "data": _digest(data), **asdict(options)}
    with Workspace.open(out, run) as workspace:
        sessions = progress(_sessions(data, options), total=count, desc="reading", unit="session")
        paths = [path for index, one in enumerate(sessions) if (path := workspace.examples(index, partial(make, one)))]
        if not paths:
            need = "a tool call that copies from history, past 512 tokens" if is_paper else "two assistant turns"
            workspace.discard()
            raise TrainingError(f"No session has {need} within its first {length} tokens.")
        recipe: Recipe = PaperRecipe() if is_paper else PerHeadRecipe()
        params = initial_params(options.policy, config, recipe.seed)
        params = _fit(recipe, params, Turns if is_paper else Examples, paths, workspace)
        save_head(Head(options.policy, Path(model).name, run["model"], params), out)
    log.info("Wrote %s. Use it with --policy %s --head %s", out, options.policy, out)


def _fit(recipe: Recipe, params: Any, kind: Any, paths: list[Path], workspace: Workspace) -> Any:
    held_out = paths[1::VALIDATION_EVERY]
    training = Stored(kind, [path for index, path in enumerate(paths) if index % VALIDATION_EVERY != 1])
    state = workspace.latest(recipe.begin(params))
    log.info(
        "Training on %d sessions from epoch %d, and validating on %d.", len(training), state.epoch + 1, len(held_out)
    )
    while state.epoch < recipe.epochs:
        state, loss = recipe.run_epoch(state, training)
        workspace.save(state)
        validation = (
            f"{recipe.validate(state.params, Stored(kind, held_out)):.5f}" if held_out else "needs two sessions"
        )
        log.info("epoch %d of %d: training loss %.5f, validation loss %s", state.epoch, recipe.epochs, loss, validation)
    return state.params


def _sessions(data: list[Path], options: Options) -> Iterator[Session]:
    for path in data:
        for session in islice(islice(read_traces(path), 0, None, options.every), options.sessions):
            yield _shortened(session) if options.short_system else session


def _shortened(session: Session) -> Session:
    first, *rest = session.messages
    if first["role"] in ("system", "developer") and isinstance(first.get("content"), str):
        first = first | {"content": first["content"][:SHORT_SYSTEM]}
    return replace(session, tools=[], messages=[first, *rest])


def _digest(data: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in (file for entry in data for file in trace_files(entry)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
