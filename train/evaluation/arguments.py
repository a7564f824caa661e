"""The tool-call arguments that a reply can only have copied from older history."""

import json
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from intentkv_jax.chat.tags import CALL, END_CALL
from train.traces import Rendered

SHORTEST, LONGEST = 5, 60
"""In characters. A shorter value can be guessed, and a longer one is prose."""

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_CALL = re.compile(
    rf'{CALL}\s*\{{\s*"name"\s*:\s*{_STRING}\s*,\s*"arguments"\s*:((?:{_STRING}|[^"<])*+){END_CALL}'.encode()
)
_LEAF = re.compile(rf"{_STRING}(?P<key>\s*:)?|-?\d[\d.eE+-]*".encode())

type Span = tuple[int, int]


def find_arguments(session: Rendered, token_bytes: Callable[[int], bytes]) -> list[list[Span]]:
    """For each turn, the session's tokens that spell each such value."""
    pieces = [token_bytes(token) for token in session.tokens.tolist()]
    text, offsets = b"".join(pieces), np.cumsum([0, *map(len, pieces)])
    found = []
    for turn, (start, end) in zip(session.layout.turns, session.replies, strict=True):
        older = text[offsets[session.layout.system_end] : offsets[turn.start]]
        current = text[offsets[turn.start] : offsets[turn.end]]
        found.append(
            [
                (int(offsets.searchsorted(first, side="right")) - 1, int(offsets.searchsorted(last)))
                for (first, last), spellings in _values(text, offsets[start], offsets[end])
                if _occurs(spellings, older) and not _occurs(spellings, current)
            ]
        )
    return found


def _values(text: bytes, start: int, end: int) -> Iterator[tuple[Span, Sequence[bytes]]]:
    """Where each string or number lies, less its quotes, and how it is spelt with and without JSON's escapes."""
    for call in _CALL.finditer(text, start, end):
        for leaf in _LEAF.finditer(text, *call.span(1)):
            if leaf["key"]:
                continue
            quoted = leaf[0].startswith(b'"')
            try:
                value = json.loads(leaf[0]) if quoted else leaf[0].decode()
            except ValueError:  # Models do write broken arguments.
                continue
            if SHORTEST <= len(value) <= LONGEST:
                first, last = leaf.start() + quoted, leaf.end() - quoted
                yield (first, last), (text[first:last], value.encode(errors="surrogatepass"))


def _occurs(spellings: Sequence[bytes], text: bytes) -> bool:
    return any(spelling in text for spelling in spellings)
