"""An earlier turn's reasoning, put where the template looks for it."""

import re

from intentkv_jax.chat.capabilities import Capabilities
from intentkv_jax.chat.encoder import BREAK
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.tags import END_THINK, THINK

_THINK_BLOCK = re.compile(rf"\s*{THINK}(.*?){END_THINK}", re.DOTALL)
_HIDDEN_END = END_THINK.replace("/", f"/{BREAK}")


def place_reasoning(message: Message, can: Capabilities, *, thinking: bool) -> Message:
    """Templates search a message for the closing tag, so one that is only quoted is hidden from them."""
    content, reasoning = message["content"], message.get("reasoning_content")
    if message["role"] == "system":  # SmolLM3's template takes any "/think" for its switch, and deletes it.
        return message | {"content": _hidden(content)}
    if message["role"] != "assistant":
        return message

    if block := _THINK_BLOCK.match(content):
        answer = _hidden(content[block.end() :])
        if can.reads_reasoning_field and not reasoning:
            return message | {"reasoning_content": block[1].strip("\n"), "content": answer.lstrip("\n")}
        return message | {"content": block[0] + answer}
    if reasoning and thinking and can.needs_think_block:
        # SmolLM3 writes one line break after the block or two. The splitter notes one by a break that it leaves in.
        end = f"{END_THINK}\n" if reasoning.endswith("\n") else f"\n{END_THINK}\n\n"
        return message | {"content": f"{THINK}\n{reasoning}{end}{content}"}
    return message | {"content": _hidden(content)}


def _hidden(text: str) -> str:
    return text.replace(END_THINK, _HIDDEN_END)
