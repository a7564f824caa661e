"""Where a prompt's system span, inputs and prune points lie, read from its token ids alone."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

type Tokens = Int[np.ndarray, " n"]


@dataclass(frozen=True)
class Markers:
    """The token ids that open each kind of message. All begin with the same control token."""

    system: tuple[int, ...]
    assistant: tuple[int, ...]
    tool: tuple[int, ...]
    """Opens a tool result, or a user message that only wraps one."""


@dataclass(frozen=True)
class Turn:
    """An input (all user and tool messages since the last assistant turn), and the prune point at its end."""

    start: int
    end: int
    task: tuple[int, int] = (0, 0)
    """The span of the last real user message so far."""

    @property
    def from_user(self) -> bool:
        return self.task[1] > self.start


@dataclass(frozen=True)
class Layout:
    system_end: int = 0
    turns: tuple[Turn, ...] = ()


def find_layout(tokens: Tokens, markers: Markers | None) -> Layout:
    if markers is None:
        return Layout()
    starts = np.flatnonzero(tokens == markers.assistant[0])

    def opens_with(header: tuple[int, ...]) -> Bool[np.ndarray, " messages"]:
        padded = np.pad(tokens, (0, len(header)), constant_values=-1)
        return (padded[starts[:, None] + np.arange(len(header))] == header).all(axis=1)

    system, assistant, tool = map(opens_with, (markers.system, markers.assistant, markers.tool))
    if system.all():
        return Layout()
    first = int(system.argmin())
    turns = []
    opened, task = first, (0, 0)
    for index in np.flatnonzero(assistant):
        for user in opened + np.flatnonzero(~(tool[opened:index] | system[opened:index]))[-1:]:
            task = int(starts[user]), int(starts[user + 1])
        turns.append(Turn(int(starts[opened]), int(starts[index]), task))
        opened = int(index) + 1
    return Layout(int(starts[first]) if first else 0, tuple(turns))
