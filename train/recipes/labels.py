"""Future-action labels (section 3.5 of the paper): the history tokens that the next tool calls copy."""

import re

import numpy as np
from jaxtyping import Int

from intentkv_jax.chat import Chat
from train.traces import Rendered
from train.traces.calls import Spelling, call_values

LOOK_AHEAD = 5
"""In tool calls."""
SHORTEST = 3
"""A shorter argument occurs anywhere by chance."""
IGNORED = -100


def future_action_labels(session: Rendered, chat: Chat) -> Int[np.ndarray, "turns tokens"]:
    """At each prune point, 1 for a history token inside an occurrence of a coming argument, and 0 for any other.

    The system span, the current input and the template's own tokens are `IGNORED`.
    """
    spelling, turns = Spelling.of(session.tokens, chat.token_bytes), session.layout.turns
    calls = [
        (turn, [form for value in values if value.length >= SHORTEST for form in value.forms])
        for turn, reply in enumerate(session.replies)
        for values in call_values(spelling, reply)
    ]
    labels = np.full((len(turns), len(session.tokens)), IGNORED, np.int8)
    for index, turn in enumerate(turns):
        labels[index, session.layout.system_end : turn.start] = 0
        coming = [forms for made, forms in calls if made >= index][:LOOK_AHEAD]
        for form in {form for forms in coming for form in forms}:
            history = spelling.offsets[[session.layout.system_end, turn.start]]
            for match in re.compile(re.escape(form)).finditer(spelling.text, *history):
                labels[index, slice(*spelling.tokens_of(*match.span()))] = 1
    labels[:, np.isin(session.tokens, list(chat.added_ids))] = IGNORED
    return labels
