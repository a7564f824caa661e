"""ShareGPT conversations, with the roles that LLaMA-Factory and ToolLLaMA add for tools."""

from typing import Any

from intentkv_jax.chat.values import describe, expect, refuse
from intentkv_jax.utils.json_files import parse_json
from train.traces.values import Object, objects, tool_call

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "tool"), "tool"),
}


def messages(turns: Any) -> list[Object]:
    return [_message(turn, place) for place, turn in objects(turns, "conversations")]


def _message(turn: Object, place: str) -> Object:
    speaker = expect(turn.get("from"), str, f"{place}.from")
    if speaker not in _ROLES:
        refuse(f"{place}.from", f"must be one of {', '.join(_ROLES)}, not {describe(speaker)}")
    place += ".value"
    text = expect(turn.get("value"), str, place)
    if speaker != "function_call":
        return {"role": _ROLES[speaker], "content": text}
    calls = parse_json(text, place)
    parallel = objects(calls if isinstance(calls, list) else [calls], place)
    return {"role": "assistant", "tool_calls": [tool_call(call, at) for at, call in parallel]}
