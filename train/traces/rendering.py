"""A session as the tokens that the model reads."""

from dataclasses import dataclass
from itertools import pairwise

from intentkv_jax.api.errors import ModelError
from intentkv_jax.api.request import Request
from intentkv_jax.api.session import Session
from intentkv_jax.chat import FIXED_DATE, Chat
from intentkv_jax.chat.turns import Layout, Tokens, find_layout
from train.traces.errors import located


@dataclass(frozen=True)
class Rendered:
    id: str
    tokens: Tokens
    layout: Layout
    replies: tuple[tuple[int, int], ...]
    """For each of `layout.turns`, the (start, end) of what the assistant wrote, its end-of-turn token included."""


def render(chat: Chat, session: Session, max_tokens: int) -> Rendered:
    """The whole session with its tools, up to the end of its last reply or to `max_tokens`.

    A session with no reply within `max_tokens` has no turns, and its tokens are its first input.
    """
    if chat.markers is None:
        raise ModelError("The model has no chat template that marks assistant turns, and traces need one.")
    with located(f"Session {session.id!r:.200} cannot be rendered"):
        tokens = chat.encode(Request(messages=session.messages, tools=session.tools or None), today=FIXED_DATE)
    # The generation prompt makes one turn more than there are replies, so every reply has a turn after it.
    turns = find_layout(tokens, chat.markers).turns
    replies = []
    for turn, following in pairwise(turns):
        start, end = turn.end + len(chat.markers.assistant), following.start
        start += chat.token_bytes(int(tokens[start])).startswith(b"\n")
        while end > start and chat.token_bytes(int(tokens[end - 1])).isspace():
            end -= 1
        if start < max_tokens:
            replies.append((start, min(end, max_tokens)))
    tokens = tokens[: replies[-1][1] if replies else min(turns[0].end, max_tokens)]
    return Rendered(session.id, tokens, find_layout(tokens, chat.markers), tuple(replies))
