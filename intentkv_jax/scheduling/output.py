"""What the scheduler hands to the device."""

from dataclasses import dataclass, field
from typing import NamedTuple

from intentkv_jax.cache.sequence import Boundary, Sequence
from intentkv_jax.cache.slot_map import Pages, SlotMap
from intentkv_jax.policies.statistics import StatisticState


@dataclass(eq=False)
class Seat:
    """A sequence's stay in the batch. It ends when the sequence finishes, is cancelled or is preempted."""

    sequence: Sequence
    index: int
    """Its place in the device's tables."""
    slots: SlotMap
    tally: StatisticState
    position: int
    """Tokens before this are in the cache, or in a step that is under way."""
    passed: int
    """The index of the last boundary passed."""
    resumed_from: int = 0
    """The value of `passed` when the stay began."""
    pause: int = 0
    """A chunk should end here, where another prompt was seen to branch off."""
    installed: bool = False
    """Whether the device's table holds this slot map."""
    active: bool = True

    @property
    def prompting(self) -> bool:
        """Its reply has not begun, or it has boundaries to pass again after a preemption."""
        sequence = self.sequence
        return sequence.length == sequence.prompt_length or self.passed + 1 < len(sequence.boundaries)

    @property
    def next_boundary(self) -> Boundary | None:
        boundaries = self.sequence.boundaries
        return boundaries[self.passed + 1] if self.passed + 1 < len(boundaries) else None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. One past its known tokens is the token being sampled on the device."""

    seat: Seat
    start: int
    end: int
    observed_from: int
    """The policy's statistic sums over the tokens from here to `end`."""
    samples: bool


class Growth(NamedTuple):
    """Fresh pages, to be cleared and appended to a seat's table."""

    seat: int
    slots: SlotMap
    """The seat's map without them."""
    columns: tuple[Pages, ...]


@dataclass
class SchedulerOutput:
    """The device applies `copies`, `installs` and `growth` in that order, then runs the chunks."""

    copies: list[tuple[Pages, Pages]] = field(default_factory=list)
    """(source, target)"""
    installs: list[tuple[int, SlotMap]] = field(default_factory=list)
    growth: list[Growth] = field(default_factory=list)
    admitted: list[Seat] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
