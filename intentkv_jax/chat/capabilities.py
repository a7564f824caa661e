"""What a chat template can do, found by rendering small conversations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from intentkv_jax.chat.calls.base import CallFormat
from intentkv_jax.chat.calls.registry import DEFAULT_FORMAT, FORMATS
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.tags import CALL, END_THINK, THINK

type Render = Callable[[list[Message], list[Any] | None], str]
"""Gives "" for a conversation that the template refuses."""

SYSTEM: Message = {"role": "system", "content": "probe-system"}
USER: Message = {"role": "user", "content": "probe-user"}
ANSWER: Message = {"role": "assistant", "content": "probe-answer"}
FOLLOW_UP: Message = {"role": "user", "content": "probe-follow-up"}
TOOL_RESULT: Message = {"role": "tool", "content": "probe-result", "tool_call_id": "probecall"}
_REMINDER: Message = {"role": "system", "content": "probe-reminder"}
_THOUGHT = "probe-thought"
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "probe-tool", "parameters": {"type": "object", "properties": {}}},
    }
]


def tool_round(arguments: Any, calls: int = 1) -> list[Message]:
    call = {"id": "probecall", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [USER, {"role": "assistant", "content": "", "tool_calls": [call] * calls}, *[TOOL_RESULT] * calls]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    form: CallFormat
    lists_tools: bool
    writes_calls: bool
    keeps_argument_text: bool
    """Arguments that are given as a string render as they stand."""
    parallel_calls: bool
    knows_reasoning: bool
    reads_reasoning_field: bool
    needs_think_block: bool
    """Reasoning renders only as a think block at the start of an answer's content."""
    first_system: bool
    later_system: bool
    needs_user: bool
    user_comes_first: bool
    user_comes_first_with_tools: bool
    roles_alternate: bool
    default_system: str

    @classmethod
    def probe(cls, render: Render, source: str) -> Self:
        def shows(messages: list[Message], *texts: str, tools: list[Any] | None = None) -> bool:
            """Whether the texts appear in this order, whitespace aside. By default they are the contents."""
            rest = "".join(render(messages, tools).split())
            for text in filter(None, texts or [message["content"] for message in messages]):
                _, found, rest = rest.partition("".join(text.split()))
                if not found:
                    return False
            return True

        def writes(form: CallFormat, arguments: Any, calls: int = 1, opening: int = 0) -> bool:
            written = [form.write("f", {"a": 1})] * calls
            messages = tool_round(arguments, calls)[opening:] + [FOLLOW_UP] * opening
            return shows(messages, *written, TOOL_RESULT["content"], tools=_TOOLS)

        has_tools = shows([USER], "probe-tool", tools=_TOOLS)
        form = next((form for form in FORMATS if has_tools and writes(form, {"a": 1})), None)
        # SmolLM3's template asks for calls in the default format, and leaves it to the caller to write past ones.
        asks_for_default = has_tools and shows([USER], CALL + '{"name"', tools=_TOOLS)
        reads_reasoning_field = shows([USER, ANSWER | {"reasoning_content": _THOUGHT}], _THOUGHT)
        knows_reasoning = END_THINK in source
        thinker = ANSWER | {"content": f"{THINK}\n{_THOUGHT}\n{END_THINK}\n{ANSWER['content']}"}
        return cls(
            form=form or DEFAULT_FORMAT,
            lists_tools=bool(form) or asks_for_default,
            writes_calls=bool(form),
            keeps_argument_text=writes(form, '{"a": 1}') if form else asks_for_default,
            parallel_calls=not form or writes(form, {"a": 1}, calls=2),
            knows_reasoning=knows_reasoning,
            reads_reasoning_field=reads_reasoning_field,
            needs_think_block=knows_reasoning and not reads_reasoning_field and shows([USER, thinker], _THOUGHT),
            first_system=shows([SYSTEM, USER], SYSTEM["content"]),
            later_system=shows([SYSTEM, USER, ANSWER, _REMINDER, FOLLOW_UP]),
            needs_user=not render([SYSTEM], None),
            user_comes_first=not shows([ANSWER, FOLLOW_UP]),
            user_comes_first_with_tools=form is not None and not writes(form, {"a": 1}, opening=1),
            roles_alternate=not shows([USER, FOLLOW_UP]),
            default_system=_default_system(render),
        )


def _default_system(render: Render) -> str:
    before, found, after = render([SYSTEM, USER], None).partition(SYSTEM["content"])
    bare = render([USER], None)
    if found and bare.startswith(before) and bare.endswith(after):
        return bare[len(before) : len(bare) - len(after)]
    return ""
