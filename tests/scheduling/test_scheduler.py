"""The scheduler against a pretend device, whose pool holds for each row a hash of the tokens up to it."""

import numpy as np
import pytest

from intentkv_jax.api.errors import RequestError
from intentkv_jax.api.stats import Stats
from intentkv_jax.cache import prefix
from intentkv_jax.cache.limits import Limits
from intentkv_jax.cache.sequence import Sequence
from intentkv_jax.chat.turns import Markers, find_layout
from intentkv_jax.policies.statistics import QueryMemory
from intentkv_jax.scheduling.scheduler import PATIENCE, Scheduler
from tests.engine.support import assert_pages_add_up

HEADS, START = 4, 100
MARKERS = Markers(system=(START, 101), assistant=(START, 102), tool=(START, 103))
SYSTEM = [*MARKERS.system, *range(20)]


def signatures(tokens):
    return np.cumsum((np.asarray(tokens) + 1) * np.arange(1, len(tokens) + 1) ** 2)


class Simulation:
    """Runs one step ahead of its records, as the engine does."""

    def __init__(self, columns, page_size=4, seed=0, seats=4, devices=1):
        self.limits = Limits(
            placement=np.array([2, 0, 3, 1]).reshape(devices, -1),
            page_size=page_size,
            page_bytes=1,
            pool_pages=columns * HEADS,
            max_model_len=4000,
            max_sequences=seats,
            step_sizes=(16, 32),
            mixed_step=16,
        )
        self.stats, self.rng = Stats(), np.random.default_rng(seed)
        self.scheduler = Scheduler(self.limits, self.stats)
        self.pool = np.zeros((columns * HEADS + devices, page_size), int)
        self.table = np.zeros((seats, HEADS, self.limits.table_width), int)
        self.favour = 0.3
        self.live, self.finished, self.chunks, self.prunes = [], [], [], []

    def ask(self, history, length, max_tokens, budget=16):
        opening = [START, self.rng.choice([103, 104])]
        prompt = np.array([*history, *opening, *self.rng.integers(0, 3, length), *MARKERS.assistant])
        layout = find_layout(prompt, MARKERS)
        self.live.append(
            Sequence(
                prompt,
                layout,
                root=b"",
                budget=budget,
                statistic=QueryMemory(),
                max_tokens=max_tokens,
                limits=self.limits,
            )
        )
        self.scheduler.add(self.live[-1])
        return self.live[-1]

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)
        self.finished.append(sequence)

    def step(self):
        step = self.scheduler.plan()
        assert sum(chunk.end - chunk.start for chunk in step.chunks) <= 32
        for source, target in step.copies:
            self.pool[target] = self.pool[source]
        for seat, slots in step.installs:
            for head, pages in enumerate(slots.dense()):
                self.table[seat, head, : np.count_nonzero(pages)] = pages[pages != 0]
        for seat, slots, columns in step.growth:
            for index, pages in enumerate(columns):
                self.table[seat, np.arange(HEADS), slots.lengths() + index], self.pool[pages] = pages, 0
        for chunk in step.chunks:
            self.run(chunk)
        self.record()
        self.chunks = [chunk for chunk in step.chunks if chunk.seat.active]
        assert_pages_add_up(self.scheduler)

    def run(self, chunk):
        """Write the chunk's rows, then check that every row it can see belongs to its own prefix."""
        seat, size = chunk.seat, self.limits.page_size
        want = signatures([*seat.sequence.tokens, seat.sequence.length % 3][: chunk.end])
        for head, pages in enumerate(seat.slots.dense()):
            logical = np.flatnonzero(pages)
            listed = self.table[seat.index, head, : len(logical)]
            position = logical[:, None] * size + np.arange(size)
            rows = self.pool[listed]
            new = (position >= chunk.start) & (position < chunk.end)
            rows[new] = want[chunk.start :]
            self.pool[listed] = rows
            np.testing.assert_array_equal(rows[position < chunk.end], want[position[position < chunk.end]])

    def record(self):
        sessions, prunes, self.prunes = self.scheduler.sessions, self.prunes, []
        for prune in prunes:
            if prune.seat.active:
                heads = prune.slots.heads()
                sessions.prune(prune, self.rng.random(len(heads)) + self.favour * (heads == 0))
        for seat, _, end, input_start, samples in self.chunks:
            sequence = seat.sequence
            if samples and sequence in self.live:
                sequence.append(sequence.length % 3)
                if sequence.length == sequence.max_length:
                    self.end(sequence)
            if not seat.active:
                continue
            if input_start < end:
                seat.tally = seat.tally.add(end, np.full(1, float(end - input_start)))
            if (boundary := seat.next_boundary) and end == boundary.position:
                if boundary.turn:
                    assert seat.tally.sums[-1][1] == boundary.turn.end - boundary.turn.start
                self.prunes += filter(None, [sessions.arrive(seat)])
            elif end == sequence.prompt_length:
                sessions.end_prefill(seat)

    def drain(self):
        for _ in range(20_000):
            if not self.live:
                return
            self.step()
        pytest.fail("The scheduler hangs.")


@pytest.mark.parametrize("seed", range(8))
def test_pages_add_up_under_random_admits_forks_prunes_cancels_and_preemptions(seed):
    page_size = (4, 16, 1, 8)[seed % 4]
    simulation = Simulation(720 // page_size, page_size, seed, devices=(1, 2, 4)[seed % 3])
    rng = simulation.rng
    for _ in range(2000):
        if len(simulation.live) < 6 and rng.random() < 0.2:
            parents = [*simulation.finished[-8:], *simulation.live]
            history = rng.choice(parents).tokens if parents and rng.random() < 0.8 else SYSTEM[: 22 * rng.integers(2)]
            if len(history) > 1200 or rng.random() < 0.2:
                history = history[: rng.integers(min(len(history), 600) + 1)]
            try:
                simulation.ask(history, rng.integers(1, 80), rng.choice([1, 5, 20, 500], p=[0.2, 0.3, 0.3, 0.2]))
            except RequestError as error:
                assert error.code == "kv_memory_exceeded"
        if simulation.live and rng.random() < 0.004:
            simulation.end(rng.choice(simulation.live))
        simulation.step()
    for _ in range(2):
        simulation.ask([], 5, 600)
    simulation.drain()
    assert simulation.stats.preemptions
    assert any(sequence.cached_tokens and sequence.boundaries[-1].history.evicted for sequence in simulation.finished)
    assert simulation.scheduler.sessions.cache.reclaim(simulation.limits.pool_columns)


def test_whatever_is_accepted_finishes_even_if_one_device_gets_the_whole_budget():
    simulation = Simulation(40, devices=4)
    simulation.favour, history = 2, SYSTEM
    for _ in range(6):
        turn = simulation.ask(history, 20, 8)
        simulation.drain()
        history = turn.tokens
    last = simulation.ask(history, 20, None)
    simulation.drain()
    assert last.length == last.max_length > last.prompt_length + 20
    assert simulation.scheduler.sessions.allocator.free_columns <= 1 < simulation.scheduler.sessions.allocator.free / 4
    with pytest.raises(RequestError, match="at its peak"):
        simulation.ask(history, 70, 1)


def run_agents(simulation, agents, turns):
    """Closed loops that send each turn as soon as the last has ended. Returns every turn after the first."""
    left = {simulation.ask(SYSTEM, 40, 20): turns - 1 for _ in range(agents)}
    later = []
    while left:
        simulation.step()
        for sequence in [sequence for sequence in left if sequence not in simulation.live]:
            if turns := left.pop(sequence):
                later.append(simulation.ask(sequence.tokens, 40, 20))
                left[later[-1]] = turns - 1
    return later


def test_more_agents_than_the_pool_holds_still_hit_the_cache():
    later = run_agents(Simulation(150, seats=16), agents=12, turns=8)
    assert np.mean([turn.prompt_length - turn.cached_tokens <= 45 for turn in later]) > 0.9


def test_a_new_request_does_not_starve_behind_cached_sessions():
    simulation = Simulation(2000, seats=1)
    turn = simulation.ask(SYSTEM, 4, 30)
    newcomer = simulation.ask([], 4, 1)
    for _ in range(PATIENCE + 100):
        simulation.step()
        if turn not in simulation.live:
            turn = simulation.ask(turn.tokens, 4, 30)
    assert newcomer in simulation.finished
    assert simulation.finished.index(newcomer) > 1


def test_snapshots_are_capped_in_host_memory(monkeypatch):
    monkeypatch.setattr(prefix, "HOST_BYTES", 20_000)
    simulation = Simulation(2000)
    later = run_agents(simulation, agents=2, turns=20)
    assert sum(snapshot.host_bytes for snapshot in simulation.scheduler.sessions.cache.snapshots()) <= 20_000
    assert all(turn.prompt_length - turn.cached_tokens <= 45 for turn in later)
