"""The token ids that open each kind of message, and what ends a turn, derived from the template."""

import re
from dataclasses import dataclass
from os.path import commonprefix

from intentkv_jax.api.errors import RequestError
from intentkv_jax.chat.capabilities import ANSWER, FOLLOW_UP, SYSTEM, TOOL_RESULT, USER, tool_round
from intentkv_jax.chat.encoder import Encoder
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.template import Template
from intentkv_jax.chat.turns import Markers, find_layout
from intentkv_jax.chat.vocabulary import Vocabulary

_DIALOGUE = [USER, ANSWER, FOLLOW_UP]


@dataclass(frozen=True)
class EndOfTurn:
    ids: frozenset[int] = frozenset()
    text: str = ""
    """For a template that spells it out."""


def find_end_of_turn(template: Template, vocabulary: Vocabulary) -> EndOfTurn:
    """What the template writes first after an answer."""
    after = _between(_render(template, _DIALOGUE), ANSWER["content"], FOLLOW_UP["content"])
    if tokens := [text for text in vocabulary.added_ids if text.strip() and after.lstrip().startswith(text)]:
        texts = max(tokens, key=len), template.can.form.end_token
        return EndOfTurn(frozenset(vocabulary.added_ids[text] for text in texts if text in vocabulary.added_ids))
    line = re.match(r"\s*\S.*", after)
    return EndOfTurn(text=line[0].rstrip() if line else "")


def find_markers(template: Template, encoder: Encoder, vocabulary: Vocabulary) -> Markers | None:
    """None unless control tokens open the assistant's messages and the user's, and tell them apart."""
    controls = tuple(vocabulary.control_ids)
    closed, dialogue = _render(template, [USER], open_reply=False), _render(template, _DIALOGUE)
    # Only the last turn's header may open a think block, so the part that all turns share is the marker.
    shared = commonprefix([_render(template, [USER]), dialogue.partition(ANSWER["content"])[0]])  # noqa: RUF071
    between_turns = shared.partition(USER["content"])[2]

    def encode(text: str) -> tuple[int, ...]:
        return tuple(encoder.encode(text).tolist())

    def role_line(header: str) -> tuple[int, ...]:
        # The line break is left out, as it can merge with the content.
        return encode(header.partition("\n")[0].rstrip())

    def from_each_control(text: str) -> list[str]:
        return [text[at:] for at in reversed(range(len(text))) if text.startswith(controls, at)]

    def markers_with(assistant: tuple[int, ...]) -> Markers:
        opener = vocabulary.token_bytes(assistant[0]).decode()

        def header(text: str, after: str, content: str) -> str:
            found = from_each_control(_between(text, after, content))
            return next((each for each in found if each.startswith(opener)), found[0] if found else "")

        def distinct(marker: tuple[int, ...]) -> tuple[int, ...]:
            return () if encode(user_header)[: len(marker)] == marker else marker

        user_header = header(dialogue, ANSWER["content"], FOLLOW_UP["content"])
        user = role_line(user_header)
        system = role_line(header(_render(template, [SYSTEM, USER]), "", SYSTEM["content"]))
        tool_header = header(_render(template, tool_round({})), between_turns, TOOL_RESULT["content"])
        if (tool := role_line(tool_header)) == user:
            tool = encode(tool_header.rstrip())
            if tool and tool[-1] not in vocabulary.added_ids.values():
                tool = tool[:-1]  # The ">" that ends a spelled-out tag merges with what follows.
        return Markers(system=distinct(system), assistant=assistant, tool=distinct(tool), user=user)

    # Some templates open the reply whether they are asked to or not, and so do not show where its header begins.
    added = shared[len(closed) :].lstrip() if shared.startswith(closed) else ""
    for opening in [added] if added else from_each_control(between_turns):
        if opening.startswith(controls):
            markers = markers_with(role_line(opening))
            if [turn.from_user for turn in find_layout(encoder.encode(dialogue), markers).turns] == [True, True]:
                return markers
    return None


def _render(template: Template, messages: list[Message], *, open_reply: bool = True) -> str:
    try:
        return template.render(messages, open_reply=open_reply)
    except RequestError:
        return ""


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = (text.partition(first)[2] if first else text).partition(second)
    return between if found else ""
