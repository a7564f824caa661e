"""OpenAI messages, checked and brought to the one form that chat templates read."""

from collections.abc import Mapping
from typing import Any

from intentkv_jax.api.errors import RequestError
from intentkv_jax.chat.values import (
    MAX_VALUES,
    Copier,
    describe,
    expect,
    expect_name,
    parse_object,
    refuse,
)

type Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(messages: Any, *, keep_argument_text: bool) -> list[Message]:
    """`keep_argument_text` is for templates that print a call's arguments as given when they are a string."""
    if not 0 < len(expect(messages, list, "messages")) <= MAX_VALUES:
        refuse("messages", f"must hold from 1 to {MAX_VALUES:,} messages")
    return [_message(item, f"messages[{index}]", keep_argument_text) for index, item in enumerate(messages)]


def _message(given: Any, place: str, keep_argument_text: bool) -> Message:
    role = expect(given, dict, place).get("role")
    if not isinstance(role, str) or role not in _ROLES:
        refuse(f"{place}.role", f"must be one of {', '.join(_ROLES)}, not {describe(role)}")
    if given.get("function_call") is not None:
        refuse(f"{place}.function_call", "is not supported: use tool_calls")
    message: Message = {
        "role": "system" if role == "developer" else role,
        "content": _text(given.get("content"), f"{place}.content"),
    }
    for key in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if expect(given.get(key), str, f"{place}.{key}", optional=True) is not None:
            message[key] = given[key]
    if (reasoning := message.pop("reasoning", None)) and not message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := expect(given.get("tool_calls"), list, f"{place}.tool_calls", optional=True):
        if role != "assistant":
            refuse(f"{place}.tool_calls", "is allowed only in an assistant message")
        message["tool_calls"] = [
            _call(call, f"{place}.tool_calls[{index}]", keep_argument_text) for index, call in enumerate(calls)
        ]
    return message


def _text(content: Any, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        refuse(place, f"must be a string, a list of text parts or null, not {describe(content)}")
    texts = []
    for index, part in enumerate(content):
        kind = expect(part, dict, f"{place}[{index}]").get("type")
        if kind not in ("text", "refusal"):
            refuse(f"{place}[{index}].type", f"must be 'text', not {describe(kind)}: the model reads only text")
        texts.append(expect(part.get(kind), str, f"{place}[{index}].{kind}"))
    return "\n".join(texts)


def _call(given: Any, place: str, keep_argument_text: bool) -> dict[str, Any]:
    function = expect(expect(given, dict, place).get("function"), dict, f"{place}.function")
    name = expect_name(function.get("name"), f"{place}.function.name")
    arguments = function.get("arguments")
    if not isinstance(arguments, str | Mapping | None):
        refuse(f"{place}.function.arguments", f"must be a string or an object, not {describe(arguments)}")
    if arguments and isinstance(arguments, str) and not keep_argument_text:
        arguments = _decoded(arguments)
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    if expect(given.get("id"), str, f"{place}.id", optional=True) is not None:
        call["id"] = given["id"]
    return call


def _decoded(arguments: str) -> dict[str, Any] | str:
    """Models do write broken arguments, and a history that holds them must still render: they stay text."""
    parsed = parse_object(arguments)
    try:
        # The depth at which they will lie in `messages`.
        return arguments if parsed is None else Copier().copy(parsed, "arguments", depth=5)
    except RequestError:
        return arguments
