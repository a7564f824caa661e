"""The model's own chat template, and what it can do, found by rendering small conversations."""

import inspect
import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from intentkv_jax.api.errors import ModelError, RequestError
from intentkv_jax.chat.inline_tools import inline_tools
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.tags import CALL, END_THINK
from intentkv_jax.chat.values import expect, refuse

FIXED_DATE = date(2025, 7, 1)
"""Stands for today in prompts that must be the same on every day, such as those that a head is fitted on."""
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")

SYSTEM: Message = {"role": "system", "content": "probe-system"}
USER: Message = {"role": "user", "content": "probe-user"}
TOOL_RESULT: Message = {"role": "tool", "content": "probe-result", "tool_call_id": "probecall"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "probe-tool",
        "parameters": {"type": "object", "properties": {}},
    },
}
# Names that transformers or Jinja binds, beside the parameters of `apply_chat_template`.
_RESERVED = {
    "self",
    "messages",
    "conversations",
    "raise_exception",
    "strftime_now",
    "namespace",
    "range",
    "dict",
}


def tool_round(arguments: Any) -> list[Message]:
    call = {"id": "probecall", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, TOOL_RESULT]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = {
            *_RESERVED,
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
        }
        try:
            self._apply([USER])
        except RequestError as error:
            raise ModelError(f"The model's chat template cannot render one user message. {error}") from error
        self.knows_reasoning = END_THINK in str(tokenizer.chat_template)
        self._knows_tools = self._writes_call({"a": 1})
        self.keeps_argument_text = self._knows_tools and self._writes_call('{"a": 1}')
        self._default_system = self._find_default_system()

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        open_reply: bool = True,
        today: date | None = None,
    ) -> str:
        variables = variables or {}
        for name in variables:
            if name in self._reserved:
                refuse(f"chat_template_kwargs.{name}", "is reserved and cannot be set")
        expect(variables.get("enable_thinking"), bool, "chat_template_kwargs.enable_thinking", optional=True)
        if not self._knows_tools:
            messages, tools = inline_tools(messages, tools, self._default_system), None
        return self._apply(messages, tools, variables, open_reply, today)

    def _apply(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        open_reply: bool = True,
        today: date | None = None,
    ) -> str:
        try:
            source = self._tokenizer.get_chat_template(tools=tools or None)
            if today:  # transformers lets no function reach a template, so the date is written into the source.
                source = _ASKS_THE_DATE.sub(lambda call: json.dumps(today.strftime(call["format"])), source)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=open_reply,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # A template is a program, and can raise anything.
            reason = str(error)[:300].encode(errors="ignore").decode()
            raise RequestError(f"The chat template failed: {reason}", param="messages") from error

    def _probe(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        try:
            return self._apply(messages, tools)
        except RequestError:
            return ""

    def _writes_call(self, arguments: Any) -> bool:
        """Whether a tool round renders whole, with its call in the one form that replies are parsed in."""
        text = "".join(self._probe(tool_round(arguments), [_TOOL]).split())
        call = CALL + '{"name":"f","arguments":{"a":1}}'
        return all(part in text for part in ("probe-tool", call, TOOL_RESULT["content"]))

    def _find_default_system(self) -> str:
        before, found, after = self._probe([SYSTEM, USER]).partition(SYSTEM["content"])
        bare = self._probe([USER])
        if found and bare.startswith(before) and bare.endswith(after):
            return bare[len(before) : len(bare) - len(after)]
        return ""
