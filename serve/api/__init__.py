"""OpenAI's wire formats: a body becomes engine requests, and their replies become a body."""

from serve.api.builder import build_body
from serve.api.limits import MAX_BODY_BYTES, load_json
from serve.api.parser import CHAT, CHAT_FIELDS, COMPLETIONS, RESPONSES, Call, parse_body

__all__ = [
    "CHAT",
    "CHAT_FIELDS",
    "COMPLETIONS",
    "MAX_BODY_BYTES",
    "RESPONSES",
    "Call",
    "build_body",
    "load_json",
    "parse_body",
]
