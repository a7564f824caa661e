"""Tools, calls and results written into plain messages, in Qwen2.5's format, for templates that lack it."""

from itertools import groupby
from typing import Any

from intentkv_jax.chat.calls.json_text import to_json
from intentkv_jax.chat.calls.registry import DEFAULT_FORMAT
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.tags import END_RESULT, RESULT

_INSTRUCTIONS = """# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{tools}
</tools>

For each function call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def inline_tool_list(messages: list[Message], tools: list[Any], default_system: str) -> list[Message]:
    has_system = messages[0]["role"] == "system"
    system = messages[0]["content"] if has_system else default_system
    instructions = _INSTRUCTIONS.format(tools="\n".join(map(to_json, tools)))
    return [{"role": "system", "content": "\n\n".join(filter(None, (system, instructions)))}, *messages[has_system:]]


def inline_calls(messages: list[Message], *, keep_argument_text: bool) -> list[Message]:
    def write(name: str, arguments: Any) -> str:
        is_text = keep_argument_text and isinstance(arguments, str)
        return DEFAULT_FORMAT.wrap(name, arguments if is_text else to_json(arguments))

    plain: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"{RESULT}\n{message['content']}\n{END_RESULT}" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in map(dict, group):
            calls = [write(**call["function"]) for call in message.pop("tool_calls", ())]
            plain.append(message | {"content": "\n".join(filter(None, (message["content"], *calls)))})
    return plain
