"""Admission, preemption, and the mix of decoding and prefill in each step."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from operator import attrgetter

from intentkv_jax.api.stats import Stats
from intentkv_jax.cache.limits import MAX_OBSERVED_CHUNKS, Limits, fit
from intentkv_jax.cache.manager import KVCacheManager, PrefixHit
from intentkv_jax.cache.prefix import ReclaimOrder, Snapshot
from intentkv_jax.cache.sequence import SPARE_COLUMNS, Sequence
from intentkv_jax.scheduling.output import Chunk, Growth, SchedulerOutput, Seat

REPLY_RESERVE = 256
"""Admission leaves room for this many more tokens of each reply. Reserving `max_tokens` would idle the pool."""
DRAIN_STEPS = 24
"""Prefill is spread over about this many steps, so that each read of the weights serves decoding too."""
FEW_DECODING = 8
"""With fewer sequences decoding, spreading gains little, and prefill runs in the largest steps."""
PATIENCE = 1000
"""Cached sessions go first, since taking turns with new ones in a full pool would recompute them all. So that
new requests do not starve, one pushes in whenever none has started for this many steps."""
GRACE_STEPS = 8
"""A new request does not push out a snapshot this young: its session's next turn is likely on the way."""
LOOK_AHEAD = 16
"""How many waiting requests one step considers."""


class Scheduler:
    def __init__(self, limits: Limits, stats: Stats) -> None:
        self.sessions = KVCacheManager(limits)
        self.running: dict[Sequence, Seat] = {}
        """Oldest first."""
        self._continuing: OrderedDict[Sequence, PrefixHit] = OrderedDict()
        self._new: OrderedDict[Sequence, PrefixHit] = OrderedDict()
        self._new_admitted = 0
        self._limits = limits
        self._stats = stats
        self._allocator, self._cache = self.sessions.allocator, self.sessions.cache

    @property
    def waiting(self) -> int:
        return len(self._continuing) + len(self._new)

    def add(self, sequence: Sequence) -> None:
        hit = self.sessions.look_up(sequence)
        (self._continuing if sequence.boundaries[hit.passed].turn else self._new)[sequence] = hit

    def remove(self, sequence: Sequence) -> None:
        """End a finished or cancelled sequence. What it computed stays in the prefix cache."""
        if seat := self.running.pop(sequence, None):
            self.sessions.leave(seat, keep=True)
        self._continuing.pop(sequence, None)
        self._new.pop(sequence, None)

    def plan(self) -> SchedulerOutput:
        """The next step. The one before it may still be under way, but no earlier one."""
        self._cache.clock += 1
        step = SchedulerOutput()
        preemptions = self._stats.preemptions
        prefilling = []
        for seat in list(self.running.values()):
            sequence, end = seat.sequence, seat.position + 1
            if end < sequence.length or seat.passed + 1 < len(sequence.boundaries):
                prefilling.append(seat)
            elif seat.active and end < sequence.max_length:
                self._schedule(step, seat, end, end)
        # Neighbours with one system span can read it together.
        step.chunks.sort(key=attrgetter("seat.sequence.system.key"))
        if self._stats.preemptions == preemptions:
            self._admit(step, prefilling)
        self._prefill(step, prefilling)
        step.chunks = [chunk for chunk in step.chunks if chunk.seat.active]
        return step

    def _prefill(self, step: SchedulerOutput, seats: list[Seat]) -> None:
        limits, decoding = self._limits, len(step.chunks)
        wanted = backlog = self._backlog(seats)
        if decoding >= FEW_DECODING:
            wanted = min(decoding + backlog // DRAIN_STEPS, 2 * limits.mixed_step)
        room = fit(limits.step_sizes, max(wanted, limits.mixed_step, 2 * decoding)) - decoding
        observed = 0
        for seat in seats:
            boundary = seat.next_boundary
            end = min(boundary.position if boundary else seat.sequence.length, seat.position + room)
            if seat.position < seat.pause:
                end = min(end, seat.pause)
            observed_from = min(max(seat.tally.start, seat.position), end)
            if seat.active and end > seat.position and (observed_from == end or observed < MAX_OBSERVED_CHUNKS):
                room -= end - seat.position
                observed += observed_from < end
                self._schedule(step, seat, end, observed_from)

    @staticmethod
    def _backlog(seats: list[Seat]) -> int:
        return sum(seat.sequence.length - seat.position for seat in seats)

    def _schedule(self, step: SchedulerOutput, seat: Seat, end: int, observed_from: int) -> None:
        """Add a chunk to the step, unless finding pages for it preempts the seat itself."""
        if (seat.installed and end <= seat.slots.columns * self._limits.page_size) or self._grow(step, seat, end):
            step.chunks.append(Chunk(seat, seat.position, end, observed_from, end >= seat.sequence.length))
            seat.position = end

    def _grow(self, step: SchedulerOutput, seat: Seat, end: int) -> bool:
        """Give the seat pages up to `end`, and bring the device's table up to date."""
        slots = seat.slots
        columns = self._limits.columns(end) - slots.columns
        if columns and not self._make_room(seat, columns):
            return False
        if not seat.installed:
            step.installs.append((seat.index, slots))
            seat.installed = True
        if columns:
            pages = self._allocator.allocate(columns)
            step.growth.append(Growth(seat.index, slots, pages))
            seat.slots = slots.extend(pages)
        seat.sequence.peak_pages = max(seat.sequence.peak_pages, seat.slots.size)
        return True

    def _make_room(self, seat: Seat, columns: int) -> bool:
        """Free pages by dropping snapshots, then by preempting the youngest seats, perhaps this one."""
        while self._allocator.free_columns < columns and seat.active:
            if self._cache.reclaim(columns, self._in_demand()) or self._cache.reclaim(columns):
                break
            sequence, victim = self.running.popitem()
            self.sessions.leave(victim, keep=False)
            self._continuing[sequence] = PrefixHit()
            self._continuing.move_to_end(sequence, last=False)
            self._stats.preemptions += 1
        return seat.active

    def _admit(self, step: SchedulerOutput, prefilling: list[Seat]) -> None:
        limits, clock = self._limits, self._cache.clock
        if not self._new:
            self._new_admitted = clock
        starved = clock - self._new_admitted > PATIENCE
        queues = (self._new, self._continuing) if starved else (self._continuing, self._new)
        foremost = [(queue, sequence) for queue in queues for sequence in islice(queue, LOOK_AHEAD)]
        for queue, sequence in foremost:
            busy = self._backlog(prefilling) >= DRAIN_STEPS * limits.step_sizes[-1]
            if busy or len(self.running) == limits.max_sequences:
                return
            before, hit = queue[sequence], self.sessions.look_up(sequence)
            queue[sequence] = hit
            if queue is self._continuing and hit.passed < before.passed:
                # Its snapshot is gone. Going first would now push out another session's, and so on round.
                self._new[sequence] = queue.pop(sequence)
                continue
            if any(self.sessions.will_cache(seat, sequence, hit) for seat in self.running.values() if seat.prompting):
                continue
            if self.running and not self._reserve(sequence, hit, insist=starved and queue is self._new):
                return
            del queue[sequence]
            if queue is self._new:
                self._new_admitted, starved = clock, False
            taken = {seat.index for seat in self.running.values()}
            seat = self.sessions.resume(step, sequence, min(set(range(len(taken) + 1)) - taken), hit)
            self.running[sequence] = seat
            step.admitted.append(seat)
            prefilling.append(seat)

    def _reserve(self, sequence: Sequence, hit: PrefixHit, insist: bool) -> bool:
        """Whether every device has room for this sequence and for all that run, after dropping snapshots."""
        limits, clock = self._limits, self._cache.clock

        def still_needs(sequence: Sequence, passed: int, position: int) -> int:
            length = min(sequence.length + REPLY_RESERVE, sequence.max_length)
            if passed + 1 == len(sequence.boundaries):
                return limits.columns(length) - limits.columns(position)
            held = limits.columns(position) - sequence.boundaries[passed].history.evicted()
            return sequence.peak_columns(passed, length) - held

        columns = SPARE_COLUMNS + still_needs(sequence, hit.passed, hit.position)
        columns += sum(still_needs(seat.sequence, seat.passed, seat.position) for seat in self.running.values())
        if self._allocator.free_columns >= columns:
            return True
        in_demand = self._in_demand()

        def spare(snapshot: Snapshot) -> bool:
            young = snapshot.standing == ReclaimOrder.CURRENT and clock - snapshot.last_used < GRACE_STEPS
            return snapshot is hit.snapshot or (not insist and (young or in_demand(snapshot)))

        return self._cache.reclaim(columns, spare)

    def _in_demand(self) -> Callable[[Snapshot], bool]:
        """Tells the snapshots that a waiting session needs, or whose system span is in use anyway."""
        wanted = {hit.snapshot for hit in self._continuing.values()}
        systems = {sequence.system.key for sequence in self.running}
        return lambda snapshot: snapshot in wanted or (snapshot.is_system and snapshot.key in systems)
