"""One HTML page that shows, turn by turn, how many heads still hold each token of a session."""

import codecs
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from intentkv_jax.chat import Chat
from intentkv_jax.model.parts import Attention
from train.traces import Rendered

if TYPE_CHECKING:
    from intentkv_jax.engine import Engine

type Holders = Int[np.ndarray, " _"]
"""How many heads hold each token."""


@dataclass(frozen=True)
class Setup:
    """What the page says of the engine."""

    model: str
    policy: str
    budget: int | str | None
    """None for a policy that never evicts."""
    heads: int
    page_size: int
    layers: int
    attention_layers: tuple[int, ...]
    """Those whose heads are counted, by their numbers in the model. A hybrid's other layers have no KV cache."""

    @classmethod
    def of(cls, engine: "Engine") -> "Setup":
        budget = engine.settings.budget if engine.policy.evicts else None
        limits, layers = engine.limits, (len(engine.config.blocks), engine.config.layers_with(Attention))
        return cls(engine.name, engine.policy.name, budget, limits.heads, limits.page_size, *layers)


def probe_turns(engine: "Engine", session: Rendered) -> Iterator[Holders]:
    """What is held as each reply begins. One at a time, so that each turn resumes from the one before."""
    for start, _ in session.replies:
        yield engine.probe(session.tokens[:start]).result().row_holders


def build_page(setup: Setup, chat: Chat, session: Rendered, holders: Iterable[Holders]) -> str:
    def by_page(held: Holders) -> list[float]:
        starts = np.arange(0, len(held), setup.page_size)
        means = np.round(np.add.reduceat(held, starts) / np.diff(starts, append=len(held)), 2).tolist()
        return [int(mean) if mean.is_integer() else mean for mean in means]

    turns = [
        {"start": start, "end": end, "live": round(float(held.sum()) / setup.heads, 1), "holders": by_page(held)}
        for (start, end), held in zip(session.replies, holders, strict=True)
    ]
    data = vars(setup) | {"id": session.id, "turns": turns, "pieces": _pieces(chat, session, setup.page_size)}
    # With no "<" in it, no message can close the script element that holds the data.
    inert = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (files("train.evaluation") / "inspection.html").read_text(encoding="utf-8").replace("{{data}}", inert)


def _pieces(chat: Chat, session: Rendered, page_size: int) -> list[tuple[int, str]]:
    """The first token and the text of each stretch that lies in one page and in one reply or input.

    A character whose bytes lie in two stretches goes to the later one.
    """
    length = len(session.tokens)
    cuts = sorted({*range(0, length, page_size), *(edge for reply in session.replies for edge in reply), length})
    spelt = [chat.token_bytes(token) for token in session.tokens.tolist()]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return [(start, decoder.decode(b"".join(spelt[start:end]))) for start, end in pairwise(cuts)]
