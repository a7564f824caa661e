"""Pieces that several formats share."""

import json
from collections.abc import Iterator
from typing import Any

from intentkv_jax.chat.values import expect, expect_name
from train.traces.errors import TraceError

type Object = dict[str, Any]


def parse_json(text: str | bytes, place: str, if_several: str = "") -> Any:
    """`if_several` is advice for a text that goes on after its first value."""
    try:
        return json.loads(text.decode("utf-8-sig") if isinstance(text, bytes) else text)
    except UnicodeDecodeError as error:
        raise TraceError(f"{place} is not UTF-8, at byte {error.start + 1}.") from error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        advice = if_several if error.msg == "Extra data" else ""
        raise TraceError(f"{place} is not JSON. {error.msg}: {line}column {error.colno}. {advice}".strip()) from error
    except ValueError as error:
        raise TraceError(f"{place} has a number with too many digits.") from error
    except RecursionError as error:
        raise TraceError(f"{place} is nested too deeply.") from error


def objects(value: Any, place: str) -> Iterator[tuple[str, Object]]:
    """Each object of a list, after its place."""
    for index, item in enumerate(expect(value, list, place)):
        yield f"{place}[{index}]", expect(item, dict, f"{place}[{index}]")


def tool_call(given: Object, place: str, arguments: str = "arguments", call_id: Any = None) -> Object:
    """A call in OpenAI's form. `arguments` is the key under which `given` holds them."""
    function = {"name": expect_name(given.get("name"), f"{place}.name"), "arguments": given.get(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def open_reply(messages: list[Object]) -> Object:
    """The assistant message that ends `messages`, added if there is none, for formats that give one in parts."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]
