"""JSON as it is sent."""

import json
from typing import Any

# ASCII only: clients that split a stream with `splitlines` would also break it at U+2028.
dump_json = json.JSONEncoder(separators=(",", ":")).encode


def sent_event(data: dict[str, Any], name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {dump_json(data)}\n\n"
