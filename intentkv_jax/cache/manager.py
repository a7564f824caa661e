"""A seat's life in the cache: resuming from a snapshot, passing boundaries, and leaving a snapshot behind."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from intentkv_jax.cache.allocator import PageAllocator
from intentkv_jax.cache.limits import Limits
from intentkv_jax.cache.prefix import PrefixCache, ReclaimOrder, Snapshot, common_length
from intentkv_jax.cache.sequence import Boundary, Sequence
from intentkv_jax.cache.slot_map import SlotMap
from intentkv_jax.policies.selection import select
from intentkv_jax.policies.statistics import StatisticState, Value
from intentkv_jax.scheduling.output import SchedulerOutput, Seat

MIN_SHARED_TOKENS = 32
"""A shared prefix is worth a wait, or an extra snapshot or chunk, from this many tokens."""


class PrefixHit(NamedTuple):
    """Where a sequence can resume. With no snapshot, that is its start."""

    snapshot: Snapshot | None = None
    passed: int = 0
    position: int = 0
    common: int = 0
    """Where the tokens first differ, which can lie past `position`."""


class Prune(NamedTuple):
    """A prune point that waits for scores: one for each entry of `slots.logical`."""

    seat: Seat
    slots: SlotMap
    boundary: Boundary
    value: Value | None
    """The policy's statistic at the prune point."""


class KVCacheManager:
    """Each active seat holds its slot map."""

    def __init__(self, limits: Limits) -> None:
        self.allocator = PageAllocator(limits.pool_pages, limits.placement)
        self.cache = PrefixCache(self.allocator)
        self._limits = limits

    def look_up(self, sequence: Sequence) -> PrefixHit:
        """The latest snapshot still held on the sequence's prefix."""
        boundaries = sequence.boundaries
        for index in reversed(range(len(boundaries))):
            boundary = boundaries[index]
            # The span's last token runs again: it yields the logits, or leads up to the next boundary.
            tail = sequence.span(index)[:-1][: sequence.reusable - boundary.position]
            if boundary.position > sequence.reusable or not (found := self.cache.find(boundary.key, tail)):
                continue
            snapshot, shared = found
            self.cache.touch(snapshot)
            position = common = boundary.position + shared
            if common > (start := sequence.observed_from(index)):
                position = max([start, *(at for at, _ in snapshot.tally.cut(start, common).sums)])
            return PrefixHit(snapshot, index, position, common)
        return PrefixHit()

    def will_cache(self, seat: Seat, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether the prompting `seat` is about to leave a snapshot that saves `sequence` much more than `hit`."""
        other = seat.sequence
        index = max(seat.passed, hit.passed)
        ours, theirs = ([at.key for at in one.boundaries[index : index + 2]] for one in (sequence, other))
        if not ours or ours[:1] != theirs[:1]:
            return False
        shared = sequence.boundaries[index].position + common_length(other.span(index), sequence.span(index))
        return (len(ours) == 2 and ours == theirs) or shared >= hit.common + MIN_SHARED_TOKENS

    def resume(self, step: SchedulerOutput, sequence: Sequence, index: int, hit: PrefixHit) -> Seat:
        """Seat a sequence on a snapshot's pages, with its own copy of a last page that is not yet full."""
        limits = self._limits
        seat = Seat(sequence, index, SlotMap.empty(limits.heads), StatisticState(), hit.position, hit.passed)
        seat.resumed_from = hit.passed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.position
        if hit.common >= hit.position + MIN_SHARED_TOKENS:
            seat.pause = hit.common
        if hit.snapshot:
            seat.tally = hit.snapshot.tally
            seat.slots = hit.snapshot.slots.cut(limits.columns(hit.position))
        self.allocator.retain(seat.slots)
        seat.tally = seat.tally.cut(sequence.observed_from(hit.passed), hit.position)
        if hit.position % limits.page_size:
            self.cache.reclaim(1)
            shared, copy = seat.slots.tail[-1], self.allocator.allocate(1)
            step.copies.append((shared, copy[0]))
            self._exchange(seat, seat.slots.cut(seat.slots.columns - 1))
            seat.slots = seat.slots.extend(copy)
        return seat

    def end_prefill(self, seat: Seat) -> None:
        """Share a prompt whose end lies far past its last boundary, as that of plain text does."""
        if seat.position - seat.sequence.boundaries[-1].position >= MIN_SHARED_TOKENS:
            self._share(seat)

    def arrive(self, seat: Seat) -> Prune | None:
        """Take a seat that has reached its next boundary past it, unless that needs scores first."""
        boundary = seat.sequence.boundaries[seat.passed + 1]
        if not seat.slots.evicted:
            self._share(seat)
        history, value, statistic = boundary.history, seat.tally.value, seat.sequence.statistic
        if statistic and boundary.turn and seat.tally.sums:
            value = statistic.update(value, seat.tally.sums[-1][1], boundary.turn)
        if max(history.end - history.start - history.least, 0) * self._limits.heads > seat.slots.evicted:
            return Prune(seat, seat.slots.fold(history.start, history.end), boundary, value)
        self._advance(seat, value)
        return None

    def prune(self, prune: Prune, scores: Float[np.ndarray, " n"]) -> int:
        """Evict down to the budget, and pass the prune point. Returns how many pages went."""
        seat, slots, history = prune.seat, prune.slots, prune.boundary.history
        if count := history.to_drop(scores, self._limits.heads):
            self._exchange(seat, slots.evict(select(scores, slots.logical, count)))
        self._advance(seat, prune.value)
        if count:
            self._supersede(seat)
        return count

    def leave(self, seat: Seat, keep: bool) -> None:
        """Give up a seat's pages, to a snapshot or to the pool."""
        seat.active = False
        if keep:
            self.cache.put(self._snapshot(seat))
        else:
            self.allocator.release(seat.slots)

    def _exchange(self, seat: Seat, slots: SlotMap) -> None:
        self.allocator.retain(slots)
        self.allocator.release(seat.slots)
        seat.slots, seat.installed = slots, False

    def _advance(self, seat: Seat, value: Value | None) -> None:
        seat.passed += 1
        seat.tally = StatisticState(value, seat.sequence.observed_from(seat.passed))
        self._share(seat)

    def _share(self, seat: Seat) -> None:
        """Snapshot a seat that goes on. It writes only past the snapshot's end, so both can hold the last page."""
        self.allocator.retain(seat.slots)
        self.cache.put(self._snapshot(seat))

    def _snapshot(self, seat: Seat) -> Snapshot:
        boundary = seat.sequence.boundaries[seat.passed]
        tail = seat.sequence.tokens[boundary.position : seat.position].tobytes()
        is_system = seat.passed > 0 and not boundary.turn and not tail
        # Once pages are gone, a resumed input saves too little to keep a sum for each of its chunks.
        tally = replace(seat.tally, sums=seat.tally.sums[-1:]) if seat.slots.evicted else seat.tally
        return Snapshot(boundary.key, tail, seat.slots, tally, is_system)

    def _supersede(self, seat: Seat) -> None:
        """Demote the session's earlier snapshots, which now pin pages that it has evicted."""
        sequence = seat.sequence
        anchored = False
        for index in range(seat.passed, -1, -1):
            boundary = sequence.boundaries[index]
            from_user = boundary.turn is not None and boundary.turn.from_user
            if index < seat.passed and (found := self.cache.find(boundary.key, sequence.span(index))):
                snapshot, shared = found
                # One that branches off is another fork's, unless it is the reply that the client rewrote.
                is_own = index == seat.resumed_from or shared * 4 == len(snapshot.tail)
                if is_own and not snapshot.is_system:
                    is_anchor = from_user and not anchored
                    self.cache.touch(snapshot, ReclaimOrder.ANCHOR if is_anchor else ReclaimOrder.SUPERSEDED)
            anchored |= from_user
            if not boundary.turn:
                break
