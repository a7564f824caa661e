"""A model's default head: the one that ships for it, or else one fitted at first start and then cached."""

import hashlib
import logging
import shutil
from pathlib import Path

from intentkv_jax.api.errors import ModelError
from intentkv_jax.api.request import Request
from intentkv_jax.calibration.study_sessions import study_messages
from intentkv_jax.chat import FIXED_DATE, Chat
from intentkv_jax.chat.turns import Tokens, find_layout
from intentkv_jax.model import Decoder
from intentkv_jax.policies.retention_head import HEAD, RetentionHead, initial_params, load_head, save_head
from intentkv_jax.utils.files import new_folder
from intentkv_jax.utils.folders import cache_folder
from intentkv_jax.utils.progress import progress
from pallas_kernels import Backend

logger = logging.getLogger("intentkv")

POLICY = "intentkv"
SHIPPED = Path(__file__).parent / "shipped"
RECIPE_VERSION = 2
"""Raise this when the fit or the generated sessions change, so that cached heads are fitted again."""
SESSIONS, MAX_TOKENS = 12, 2048


def ready_default_head(decoder: Decoder, chat: Chat) -> RetentionHead | None:
    """None if it has yet to be fitted."""
    model = decoder.fingerprint
    if HEAD.holds(SHIPPED / model):
        return load_head(SHIPPED / model, POLICY, decoder)
    if chat.markers is None:  # With no prune points, nothing is ever scored.
        return RetentionHead(POLICY, "this one", model, initial_params(POLICY, decoder.config))
    if (cached := _cached(decoder, chat)).exists():
        try:
            return load_head(cached, POLICY, decoder)
        except ModelError as error:
            logger.warning("The cached head is unusable: %s", error)
            shutil.rmtree(cached, ignore_errors=True)
    return None


def _cached(decoder: Decoder, chat: Chat) -> Path:
    recipe = repr((RECIPE_VERSION, decoder.dtype.name, decoder.config.rope, _session_tokens(chat, 0).tolist()))
    return cache_folder() / "heads" / f"{decoder.fingerprint}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"


def default_head(decoder: Decoder, chat: Chat, backend: Backend) -> RetentionHead:
    if head := ready_default_head(decoder, chat):
        return head
    cached = _cached(decoder, chat)
    logger.info("Fitting this model's retention head, once: minutes on a CPU. It is kept in %s.", cached)
    head = fit_on_generated_sessions(decoder, chat, backend)
    try:
        with new_folder(cached) as folder:
            save_head(head, folder)
    except (OSError, ModelError) as error:
        if HEAD.holds(cached):  # Another process was quicker.
            return load_head(cached, POLICY, decoder)
        logger.warning("The head cannot be cached, so the next start will fit it again: %s", error)
    return head


def _session_tokens(chat: Chat, seed: int) -> Tokens:
    return chat.encode(Request(messages=study_messages(seed)), today=FIXED_DATE)


def fit_on_generated_sessions(decoder: Decoder, chat: Chat, backend: Backend) -> RetentionHead:
    # Optax is slow to import, and most starts fit nothing.
    from intentkv_jax.calibration.fit import PerHeadRecipe
    from intentkv_jax.calibration.observer import Observer
    from intentkv_jax.calibration.targets import make_examples

    length = min(MAX_TOKENS, decoder.config.context_length)
    observer, sessions = Observer(decoder, length, backend), []
    for seed in progress(range(SESSIONS), "Fitting the head", unit="session", leave=False, disable=None):
        tokens = _session_tokens(chat, seed)[:length]
        if turns := find_layout(tokens, chat.markers).turns:
            tokens = tokens[: turns[-1].start]
        if examples := make_examples(observer, tokens, find_layout(tokens, chat.markers)):
            sessions.append(examples)

    recipe = PerHeadRecipe()
    state = recipe.begin(initial_params(POLICY, decoder.config))
    while sessions and state.epoch < recipe.epochs:
        state, _ = recipe.run_epoch(state, sessions)
    return RetentionHead(POLICY, "this one, at first start", decoder.fingerprint, state.params)
