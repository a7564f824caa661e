"""A small sort key that puts prompts with a common prefix side by side, the shortest first.

The key is a row of checksums over successive pieces of the prompt, so sorting keys walks the tree of
prefixes depth first. A collision costs at most some reuse: the prefix cache never sees these keys.
"""

import json
import zlib
from collections.abc import Iterator
from itertools import islice, takewhile
from operator import eq
from typing import Any

from intentkv_jax.api.request import Request

MAX_PIECES = 64
FIRST_BLOCK = 256
CHECKSUM_BYTES = 4

type Key = tuple[bytes, int]


def order_key(request: Request) -> Key:
    """The checksums, then the prompt's length, which orders what they cannot tell apart."""
    if request.messages is not None:
        messages, tail = [_as_text(message) for message in request.messages], ""
    elif request.text is not None:
        *messages, tail = request.text.split("<|im_start|>")
    else:
        messages, tail = [], _as_text(list(request.token_ids or ()))

    def pieces() -> Iterator[str]:
        yield _as_text([request.cache_salt, request.kv_budget, request.tools])
        for message in messages:
            yield from _blocks(message)
            yield message
        # A later prompt may carry on where the tail stops, so its end must stay out of the key.
        yield from _blocks(tail)

    checksums = b"".join(zlib.crc32(piece.encode()).to_bytes(CHECKSUM_BYTES) for piece in islice(pieces(), MAX_PIECES))
    return checksums, sum(map(len, messages)) + len(tail)


def continues(earlier: Key, later: Key) -> bool:
    """Whether `later` may be a later turn of the same session."""
    return later[0].startswith(earlier[0]) and later[1] > earlier[1]


def common_pieces(one: Key, other: Key) -> int:
    return sum(takewhile(bool, map(eq, one[0], other[0]))) // CHECKSUM_BYTES


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _blocks(text: str) -> Iterator[str]:
    """Whole blocks of doubling size, so that questions on one long document meet."""
    start, end = 0, FIRST_BLOCK
    while end < len(text):
        yield text[start:end]
        start, end = end, 2 * end
