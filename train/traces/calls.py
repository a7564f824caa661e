"""The argument values of the tool calls in a rendered session."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from intentkv_jax.chat.calls.base import Region
from intentkv_jax.chat.calls.json_text import STRING
from intentkv_jax.chat.calls.registry import FORMATS
from intentkv_jax.chat.turns import Tokens

_LEAF = re.compile(rf"{STRING}(?P<key>\s*:)?|-?\d[\d.eE+-]*".encode())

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
    """The values of each call in a reply, whichever format the template wrote it in."""
    for form in FORMATS:
        for regions in form.locate(spelling.text, *spelling.offsets[list(reply)].tolist()):
            yield [value for region in regions for value in _values(spelling, region)]


def _values(spelling: Spelling, region: Region) -> Iterator[Value]:
    if not region.is_json:
        text = spelling.text[region.start : region.end].decode(errors="replace")
        forms = json.dumps(text, ensure_ascii=False)[1:-1].encode(), text.encode()
        yield Value(spelling.tokens_of(region.start, region.end), len(text), forms)
        return
    for leaf in _LEAF.finditer(spelling.text, region.start, region.end):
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
