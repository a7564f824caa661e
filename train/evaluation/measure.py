"""A replay of the sessions, scored against the full cache."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from intentkv_jax.engine import Engine
from intentkv_jax.engine.probe import live_rows
from train.evaluation.arguments import find_arguments
from train.evaluation.errors import EvaluationError
from train.evaluation.replay import replay
from train.evaluation.scoring import Hidden, score
from train.evaluation.sums import SessionSums
from train.traces import Rendered, Session, render

log = logging.getLogger("intentkv")

type States = dict[tuple[int, int], Hidden]
"""By (session, turn), the final hidden states that predict the reply's tokens."""


def render_sessions(engine: Engine, sessions: Iterable[Session]) -> list[Rendered]:
    """The sessions that have a reply within the context, cut there."""
    kept = []
    for session in sessions:
        rendered = render(engine.chat, session, engine.limits.max_model_len - 1)
        if rendered.replies:
            kept.append(rendered)
        else:
            log.warning("Session %s is left out: it has no assistant turn within the context.", session.id)
    if not kept:
        raise EvaluationError(f"No session has an assistant turn within {engine.limits.max_model_len} tokens.")
    return kept


def measure(
    engine: Engine,
    sessions: Sequence[Rendered],
    full: States | None = None,
    *,
    on_turn: Callable[[], object] = lambda: None,
    **request_fields: Any,
) -> tuple[list[SessionSums], States]:
    """Without `full`, this is the full cache's replay: it is its own reference, and its states are returned."""
    tallies = [SessionSums() for _ in sessions]
    arguments = [find_arguments(session, engine.chat.token_bytes) for session in sessions]
    states: States = {}
    for index, turn, probe in replay(engine, sessions, **request_fields):
        tally, (start, end), hidden = tallies[index], sessions[index].replies[turn], probe.hidden[:-1]
        if full is None:
            states[index, turn] = hidden
        scores = score(engine.logits, hidden, (full or states)[index, turn], sessions[index].tokens[start:end])
        tally.turns += 1
        tally.tokens += end - start
        tally.kl += float(scores.kl.sum())
        for first, last in arguments[index][turn]:
            tally.arguments += 1
            tally.argument_nll += float(scores.nll[first - start : last - start].sum())
            # The first token chooses among the values that would fit. The others only copy.
            tally.argument_matches += bool(scores.is_top[first - start + 1 : last - start].all())
        tally.peak_kv_bytes = max(tally.peak_kv_bytes, int(probe.usage.peak_kv_bytes))
        tally.cached_tokens += int(probe.usage.cached_tokens)
        tally.prompt_tokens += start
        tally.live_rows += live_rows(probe.holders, end, engine.limits.page_size, engine.limits.heads)
        on_turn()
    return tallies, states
