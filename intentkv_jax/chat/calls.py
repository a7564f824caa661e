"""The JSON between a tool call's tags."""

import json
import re
import uuid

from intentkv_jax.api.reply import ToolCall
from intentkv_jax.chat.values import parse_object

_USUAL_FORM = re.compile(r'\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"arguments"\s*:(.*)\}', re.DOTALL)
_ESCAPE = re.compile(r"\\.")


def parse_call(body: str) -> ToolCall | None:
    call = parse_object(body)
    if call is None or not isinstance(name := call.get("name"), str) or not name:
        return None
    arguments = call.get("arguments")
    if arguments is None:
        if call.keys() - {"name", "arguments"}:
            return None  # The arguments may be under another key, and must not be lost.
        arguments = "{}"
    elif not isinstance(arguments, str):
        # The model's own spelling renders back to the tokens that it wrote.
        written = _USUAL_FORM.fullmatch(body.strip())
        if written and parse_object(written[1]) is not None:
            arguments = written[1].strip()
        else:
            arguments = json.dumps(arguments, ensure_ascii=False)
    if parse_object(arguments) is None:
        return None
    try:
        (name + arguments).encode()
    except UnicodeEncodeError:  # An escape such as \ud800 decodes to text that no client could be sent.
        return None
    return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=name, arguments=arguments)


def ends_in_string(text: str, starts_in_string: bool) -> bool:
    """A JSON string cannot span lines, so a stray quote misleads only until the end of its line."""
    _, line_break, line = text.rpartition("\n")
    odd_quotes = _ESCAPE.sub("", line).count('"') % 2 == 1
    return odd_quotes != (starts_in_string and not line_break)
