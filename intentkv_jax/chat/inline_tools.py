"""Tools, calls and results written into plain messages, in Qwen2.5's format, for templates that lack it."""

import json
from functools import partial
from itertools import groupby
from typing import Any

from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.tags import CALL, END_CALL, END_RESULT, RESULT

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

_to_json = partial(json.dumps, ensure_ascii=False)


def inline_tools(messages: list[Message], tools: list[Any] | None, default_system: str) -> list[Message]:
    plain: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"{RESULT}\n{message['content']}\n{END_RESULT}" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain.extend(map(_inline_calls, group))
    if tools:
        system = plain.pop(0)["content"] if plain[0]["role"] == "system" else default_system
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_to_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join(filter(None, (system, instructions)))})
    return plain


def _inline_calls(message: Message) -> Message:
    message = dict(message)
    calls = [f"{CALL}\n{_to_json(call['function'])}\n{END_CALL}" for call in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, (message["content"], *calls)))}
