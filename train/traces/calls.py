"""The argument values of the tool calls in a rendered session."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from intentkv_jax.chat.tags import CALL, END_CALL
from intentkv_jax.chat.turns import Tokens

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_CALL = re.compile(
    rf'{CALL}\s*\{{\s*"name"\s*:\s*{_STRING}\s*,\s*"arguments"\s*:((?:{_STRING}|[^"<])*+){END_CALL}'.encode()
)
_LEAF = re.compile(rf"{_STRING}(?P<key>\s*:)?|-?\d[\d.eE+-]*".encode())

type Span = tuple[int, int]


class Spelling(NamedTuple):
    """A session's bytes, and where each token begins in them."""

    text: bytes
    offsets: Int[np.ndarray, " edges"]

    @classmethod
    def of(cls, tokens: Tokens, token_bytes: Callable[[int], bytes]) -> "Spelling":
        pieces = [token_bytes(token) for token in tokens.tolist()]
        return cls(b"".join(pieces), np.cumsum([0, *map(len, pieces)]))

    def tokens_of(self, first: int, last: int) -> Span:
        """The tokens that touch these bytes."""
        return int(self.offsets.searchsorted(first, side="right")) - 1, int(self.offsets.searchsorted(last))

    def between(self, start: int, end: int) -> bytes:
        return self.text[self.offsets[start] : self.offsets[end]]


class Value(NamedTuple):
    """A string, less its quotes, or a number."""

    tokens: Span
    length: int
    """In characters."""
    forms: tuple[bytes, bytes]
    """With and without JSON's escapes."""


def call_values(spelling: Spelling, reply: Span) -> Iterator[list[Value]]:
    """The values of each call in a reply."""
    for call in _CALL.finditer(spelling.text, *spelling.offsets[list(reply)]):
        yield list(_values(spelling, call))


def _values(spelling: Spelling, call: re.Match[bytes]) -> Iterator[Value]:
    for leaf in _LEAF.finditer(spelling.text, *call.span(1)):
        if leaf["key"]:
            continue
        quoted = leaf[0].startswith(b'"')
        try:
            value = json.loads(leaf[0]) if quoted else leaf[0].decode()
        except ValueError:  # Models do write broken arguments.
            continue
        first, last = leaf.start() + quoted, leaf.end() - quoted
        forms = spelling.text[first:last], value.encode(errors="surrogatepass")
        yield Value(spelling.tokens_of(first, last), len(value), forms)
