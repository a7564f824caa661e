"""Anthropic's messages, whose calls, results and thoughts are blocks of content."""

import json
from typing import Any

from intentkv_jax.chat.values import describe, expect, refuse
from train.traces.values import Object, objects, open_reply, tool_call

# The endings also match the blocks of tools that the server runs, such as `web_search_tool_result`.
_CALL, _RESULT, _THOUGHT = "tool_use", "tool_result", "thinking"


def has_blocks(given: Any) -> bool:
    """Without these blocks, Anthropic's messages are also OpenAI's."""
    return any(
        isinstance(block, dict) and str(block.get("type")).endswith((_CALL, _RESULT, _THOUGHT))
        for _, message in objects(given, "messages")
        if isinstance(message.get("content"), list)
        for block in message["content"]
    )


def messages(given: Any) -> list[Object]:
    converted: list[Object] = []
    for place, message in objects(given, "messages"):
        content = message.get("content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for at, block in objects(blocks, f"{place}.content"):
            _add(converted, expect(message.get("role"), str, f"{place}.role"), block, at)
    return converted


def _add(converted: list[Object], role: str, block: Object, place: str) -> None:
    """Messages of one role in a row are one turn, as they are to Anthropic's API."""
    kind = expect(block.get("type"), str, f"{place}.type")
    if kind.endswith(_RESULT):
        content = block.get("content")
        if kind != _RESULT:
            content = json.dumps(content, ensure_ascii=False)
        converted.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
    elif kind.endswith(_CALL):
        open_reply(converted)["tool_calls"].append(tool_call(block, place, "input", block.get("id")))
    elif kind == _THOUGHT:
        reply, thought = open_reply(converted), expect(block.get(kind), str, f"{place}.{kind}")
        reply["reasoning_content"] = reply.get("reasoning_content", "") + thought
    elif kind == "text":
        if not converted or converted[-1]["role"] != role or role == "tool":
            converted.append({"role": role, "content": [], "tool_calls": []})
        converted[-1]["content"].append(block)
    elif kind != "redacted_thinking":
        refuse(f"{place}.type", f"must be text, thinking, a call or a result, not {describe(kind)}")
