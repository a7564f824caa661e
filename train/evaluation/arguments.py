"""The tool-call arguments that a reply can only have copied from older history."""

from collections.abc import Callable

from train.traces import Rendered
from train.traces.calls import Span, Spelling, call_values

SHORTEST, LONGEST = 5, 60
"""In characters. A shorter value can be guessed, and a longer one is prose."""


def find_arguments(session: Rendered, token_bytes: Callable[[int], bytes]) -> list[list[Span]]:
    """For each turn, the session's tokens that spell each such value."""
    spelling, found = Spelling.of(session.tokens, token_bytes), []
    for turn, reply in zip(session.layout.turns, session.replies, strict=True):
        older, current = spelling.between(session.layout.system_end, turn.start), spelling.between(turn.start, turn.end)
        found.append(
            [
                value.tokens
                for values in call_values(spelling, reply)
                for value in values
                if SHORTEST <= value.length <= LONGEST
                and any(form in older for form in value.forms)
                and not any(form in current for form in value.forms)
            ]
        )
    return found
