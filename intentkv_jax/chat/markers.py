"""The token ids that open each kind of message, derived from the template."""

from intentkv_jax.api.errors import RequestError
from intentkv_jax.chat.encoder import Encoder
from intentkv_jax.chat.template import SYSTEM, TOOL_RESULT, USER, Template, tool_round
from intentkv_jax.chat.turns import Markers
from intentkv_jax.chat.vocabulary import Vocabulary


def find_markers(template: Template, encoder: Encoder, vocabulary: Vocabulary) -> Markers | None:
    """None unless one control token opens every kind of message."""
    try:
        closed = template.render([USER], open_reply=False)
        opened = template.render([USER])
        with_system = template.render([SYSTEM, USER])
        with_result = template.render(tool_round({}))
    except RequestError:
        return None

    def encode(text: str) -> tuple[int, ...]:
        return tuple(encoder.encode(text).tolist())

    def role_line(header: str) -> tuple[int, ...]:
        # The line break is left out, as it can merge with the content.
        return encode(header.partition("\n")[0].rstrip())

    assistant = role_line(opened[len(closed) :]) if opened.startswith(closed) else ()
    if not assistant or assistant[0] not in vocabulary.control_ids.values():
        return None
    opener = vocabulary.token_bytes(assistant[0]).decode()

    def header(text: str, content: str) -> str:
        before, found, _ = text.partition(content)
        return before[before.rindex(opener) :] if found and opener in before else ""

    system = role_line(header(with_system, SYSTEM["content"]))
    tool = encode(header(with_result, TOOL_RESULT["content"]).rstrip())
    if tool and tool[-1] not in vocabulary.added_ids.values():
        tool = tool[:-1]  # The ">" that ends a spelled-out tag merges with what follows.
    user = encode(header(closed, USER["content"]))
    if not user or any(user[: len(marker)] == marker for marker in (system, assistant, tool)):
        return None
    return Markers(system=system, assistant=assistant, tool=tool)
