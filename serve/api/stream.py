"""Choosing how an answer is streamed, if the body asks for that."""

from collections.abc import Sequence
from typing import Any, Protocol

from intentkv_jax.api.reply import Delta, Reply
from serve.api.builder import Stamp, TokenBytes
from serve.api.chunks import ChatChunks, TextChunks
from serve.api.events import ResponseEvents
from serve.api.fields import Fields
from serve.api.parser import CHAT, RESPONSES, Call


class Stream(Protocol):
    """Each method returns server-sent events, perhaps none. Joined, they say what `build_body` would."""

    def start(self) -> str: ...

    def feed(self, index: int, delta: Delta) -> str:
        """`delta` is what choice `index` has gained, over any number of tokens."""

    def finish(self, replies: Sequence[Reply]) -> str: ...

    def fail(self, error: dict[str, Any]) -> str:
        """`error` is the object that an error body has under that name."""


def open_stream(call: Call, token_bytes: TokenBytes, stamp: Stamp) -> Stream | None:
    fields = Fields(call.body)
    options = fields.child("stream_options")
    with_usage = options.take("include_usage", bool, default=False)
    options.finish({"continuous_usage_stats": False, "include_obfuscation": False})
    if not fields.take("stream", bool):
        return None
    if call.url == RESPONSES:
        return ResponseEvents(call, token_bytes, stamp)
    return (ChatChunks if call.url == CHAT else TextChunks)(call, token_bytes, stamp, with_usage)
