"""Hermes's markup, which writes the tools, calls, results and thoughts into the text of messages."""

import ast
import json
import re
import warnings
from typing import Any

from intentkv_jax.chat.calls.json_text import STRING, to_json
from intentkv_jax.chat.calls.registry import DEFAULT_FORMAT
from intentkv_jax.chat.tags import CALL, END_CALL, END_RESULT, END_THINK, RESULT, THINK
from intentkv_jax.chat.values import well_formed
from train.traces.values import Object, made_up_id

_THOUGHT = re.compile(rf"\s*{THINK}(.*?){END_THINK}\n*", re.DOTALL)
# Some data sets spell the line breaks around a call as a backslash and an n.
_CALL = re.compile(
    rf"""\n?{CALL}(?:\s|\\n)*+(\{{(?:{STRING}|'(?:[^'\\]|\\.)*+'|[^"'<\\])*+)(?:\s|\\n)*+(?:{END_CALL}|\Z)""", re.DOTALL
)
_RESULTS = re.compile(rf"\s*{RESULT}(.*){END_RESULT}\s*", re.DOTALL)
_BETWEEN_RESULTS = re.compile(rf"{END_RESULT}\s*{RESULT}")
_TOOLS = re.compile(r"<tools>\s*+([\[{].*?)</tools>", re.DOTALL)
# How the instructions around the list begin, in Hermes's words and in Qwen's. They end with an example of a call.
_OPENING = re.compile(r"You are a function calling AI model|# Tools\n\nYou may call")
_EXAMPLE = re.compile(rf"{CALL}(?:\s|\\n)*+\{{.*?{END_CALL}", re.DOTALL)


def has_markup(messages: list[Object]) -> bool:
    patterns = {"system": _TOOLS.search, "assistant": _CALL.search, "tool": _RESULTS.fullmatch}
    return any(patterns[message["role"]](message["content"]) for message in messages if message["role"] in patterns)


def has_wrapped_results(messages: list[Object]) -> bool:
    """A chat template would wrap these a second time."""
    return any(message["role"] == "tool" and _RESULTS.fullmatch(message["content"]) for message in messages)


def unwrap(messages: list[Object]) -> tuple[list[Object], list[Any]]:
    """The messages without their markup, and the tools that the system message listed."""
    plain: list[Object] = []
    tools: list[Any] = []
    unanswered: dict[str, Object] = {}
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "assistant":
            reply = _reply(message)
            unanswered = {made_up_id(len(plain), at): call for at, call in enumerate(reply.get("tool_calls", ()))}
            plain.append(reply)
        elif role == "system" and (found := _listed_tools(text)):
            tools, rest = found
            plain += [message | {"content": rest}] if rest else []
        elif (role == "tool" or (role == "user" and unanswered)) and (results := _RESULTS.fullmatch(text)):
            parts = _BETWEEN_RESULTS.split(results[1])
            own = message if len(parts) == 1 else {}
            plain += [_result(own, part.removeprefix("\n").removesuffix("\n"), unanswered) for part in parts]
        else:
            plain.append(message)
    return plain, tools


def _reply(message: Object) -> Object:
    """A call that cannot be read stays in the text, as the model wrote it."""
    reply, text, calls = dict(message), message["content"], list(message.get("tool_calls", ()))
    if not message.get("reasoning_content") and (thought := _THOUGHT.match(text)):
        text = text[thought.end() :]
        if thought[1].strip():
            reply["reasoning_content"] = thought[1].strip("\n")

    def take(block: re.Match[str]) -> str:
        found = DEFAULT_FORMAT.parse(block[1], ()) or DEFAULT_FORMAT.parse(to_json(_value(block[1])), ())
        calls.extend({"type": "function", "function": {"name": one.name, "arguments": one.arguments}} for one in found)
        return "" if found else block[0]

    text = _CALL.sub(take, text)
    return reply | ({"content": text.rstrip(), "tool_calls": calls} if calls else {"content": text})


def _result(message: Object, text: str, unanswered: dict[str, Object]) -> Object:
    """Hermes puts a result in an object with its tool's name. Any other object is the tool's own output."""
    call_id, value = message.get("tool_call_id"), _value(text)
    fitting = list(unanswered)
    if isinstance(value, dict) and value.keys() - {"tool_call_id"} == {"name", "content"}:
        named = [key for key in fitting if unanswered[key]["function"]["name"] == value["name"]]
        if named or "tool_call_id" in value:
            fitting, content = named or fitting, value["content"]
            text = well_formed(content if isinstance(content, str) else to_json(content))
            call_id = call_id or well_formed(str(value.get("tool_call_id") or ""))
    if fitting:
        key = next((key for key in fitting if call_id and unanswered[key].get("id") == call_id), fitting[0])
        call_id = unanswered.pop(key).setdefault("id", call_id or key)
    return message | {"role": "tool", "content": text} | ({"tool_call_id": call_id} if call_id else {})


def _listed_tools(system: str) -> tuple[list[Any], str] | None:
    """The tools, and the rest of the message. The template writes its own instructions on how to call them."""
    if not (block := _TOOLS.search(system)):
        return None
    if not isinstance(tools := _value(block[1]), list):
        tools = [tools] if tools else [_value(line) for line in block[1].split("\n") if line.strip()]
    if not all(isinstance(tool, dict) and tool.keys() & {"name", "function"} for tool in tools):
        return None
    start, end = block.span()
    if opening := _OPENING.search(system, 0, start):
        example = _EXAMPLE.search(system, end)
        start, end = opening.start(), example.end() if example else end
    return tools, "\n\n".join(filter(None, (system[:start].strip(), system[end:].strip())))


def _value(text: str) -> Any:
    """JSON, or the same data as Python prints it, which Hermes's data sets mix. None for any other text."""
    try:
        try:
            return json.loads(text)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
                return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
