"""OpenAI's chat messages, old and new, and the input of its Responses API."""

from typing import Any

from intentkv_jax.chat.calls.json_text import to_json
from intentkv_jax.chat.values import describe, expect, refuse
from train.traces.values import Object, objects, open_reply, tool_call


def chat_messages(given: Any) -> list[Object]:
    """`function_call` and the role `function`, which ToolBench uses, become tool calls and results."""
    messages = []
    for place, message in objects(given, "messages"):
        if (call := message.get("function_call")) is not None and not message.get("tool_calls"):
            place += ".function_call"
            message = message | {"tool_calls": [tool_call(expect(call, dict, place), place)]}
        role = message.get("role")
        messages.append(message | {"role": "tool" if role == "function" else role, "function_call": None})
    return messages


def responses_messages(given: Any) -> list[Object]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Object] = []
    for place, item in objects(given, "input"):
        if not add_item(messages, item, place):
            refuse(f"{place}.type", f"must be a message, reasoning, a call or its output, not {describe(item['type'])}")
    return messages


def add_item(messages: list[Object], item: Object, place: str) -> bool:
    """False for an item of a type that chat messages cannot hold."""

    def call(given: Object) -> None:
        open_reply(messages)["tool_calls"].append(tool_call(given, place, call_id=item.get("call_id")))

    def result(output: Any) -> None:
        content = _parts(output, f"{place}.output")
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})

    match item.get("type", "message"):
        case "message" if item.get("role") == "assistant":
            open_reply(messages)["content"] += _parts(item.get("content"), f"{place}.content")
        case "message":
            messages.append({"role": item.get("role"), "content": _parts(item.get("content"), f"{place}.content")})
        case "reasoning":
            if parts := _parts(item.get("content") or [], f"{place}.content"):
                thought = (expect(part.get("text"), str, f"{place}.content.text") for part in parts)
                open_reply(messages)["reasoning_content"] = "".join(thought)
        case "function_call":
            call(item)
        case "custom_tool_call":
            call(item | {"arguments": {"input": item.get("input")}})
        case "local_shell_call":
            call({"name": "local_shell", "arguments": item.get("action")})
        case "tool_search_call":
            call(item | {"name": "tool_search"})
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            result(item.get("output"))
        case "tool_search_output":
            result(to_json(item.get("tools")))
        case _:
            return False
    return True


def _parts(content: Any, place: str) -> list[Object]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part | {"type": "text"} if "text" in part else part for _, part in objects(content, place)]
