"""The model's own chat template."""

import inspect
import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from intentkv_jax.api.errors import ModelError, RequestError
from intentkv_jax.chat.capabilities import USER, Capabilities
from intentkv_jax.chat.encoder import BREAK
from intentkv_jax.chat.history import fit_history
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.tags import END_THINK
from intentkv_jax.chat.values import expect, refuse

FIXED_DATE = date(2025, 7, 1)
"""Stands for today in prompts that must be the same on every day, such as those that a head is fitted on."""
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")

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
        self.can = Capabilities.probe(self._probe, str(tokenizer.chat_template))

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

        def apply(*, thinking: bool) -> str:
            return self._apply(*fit_history(messages, tools, self.can, thinking=thinking), variables, open_reply, today)

        text = apply(thinking=True)
        # With thinking off, a template that writes no reasoning itself may give every answer an empty think block.
        inlined = self.can.needs_think_block and any(message.get("reasoning_content") for message in messages)
        return apply(thinking=False) if inlined and text.rstrip().endswith(END_THINK) else text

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
            reason = str(error).replace(BREAK, "")[:300].encode(errors="ignore").decode()
            raise RequestError(f"The chat template failed: {reason}", param="messages") from error

    def _probe(self, messages: list[Message], tools: list[Any] | None) -> str:
        try:
            return self._apply(messages, tools)
        except RequestError:
            return ""
