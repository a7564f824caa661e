"""OpenAI's wire formats: a body becomes engine requests, and their replies become a body or a stream."""

from serve.api.builder import Stamp, build_body
from serve.api.limits import MAX_BODY_BYTES, check_count, check_size, load_json
from serve.api.parser import CHAT, CHAT_FIELDS, COMPLETIONS, RESPONSES, Call, parse_body
from serve.api.stream import Stream, open_stream

__all__ = [
    "CHAT",
    "CHAT_FIELDS",
    "COMPLETIONS",
    "MAX_BODY_BYTES",
    "RESPONSES",
    "Call",
    "Stamp",
    "Stream",
    "build_body",
    "check_count",
    "check_size",
    "load_json",
    "open_stream",
    "parse_body",
]
