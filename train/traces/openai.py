"""OpenAI's chat messages, old and new, and the input of its Responses API."""

from typing import Any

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
                open_reply(messages)["tool_calls"].append(tool_call(item, place, call_id=item.get("call_id")))
            case "function_call_output":
                content = _parts(item.get("output"), f"{place}.output")
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
            case kind:
                refuse(f"{place}.type", f"must be a message, reasoning, a call or its output, not {describe(kind)}")
    return messages


def _parts(content: Any, place: str) -> list[Object]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part | {"type": "text"} if "text" in part else part for _, part in objects(content, place)]
