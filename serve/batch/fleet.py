"""Feeding lines to a cluster's workers, and replacing those that die."""

import logging
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from intentkv_jax.api.errors import IntentKVError, RequestError
from intentkv_jax.api.stats import Stats
from serve.api import Call
from serve.batch.cluster import Cluster, Remote
from serve.batch.errors import BatchError
from serve.batch.runner import QUEUE_DEPTH, Record
from serve.batch.shares import Shares
from serve.batch.source import Entry, Line, Source
from serve.batch.worker import Answers, EngineSpec, Loaded

log = logging.getLogger("intentkv")

PLACEMENT_SECONDS = 60
MAX_STRIKES = 3
"""Deaths that one line may be unfinished at. Each try has less company, and the last has none to share the blame."""
MAX_DEATHS = 5
"""Of one worker and its replacements, with no line finished in between."""


@dataclass(eq=False)
class _Member:
    """One life of a worker. It always has one call under way, unless it is loaded and has nothing to do."""

    index: int
    remote: Remote
    call: Future[Any] | None
    replaces: bool
    deaths: int
    host: str | None = None
    seats: int = 0
    """Its engine's `max_sequences`, or 0 until it has loaded."""
    running: dict[int, tuple[Entry, Line]] = field(default_factory=dict)
    stats: Stats = field(default_factory=Stats)


class Fleet:
    def __init__(
        self, cluster: Cluster, spec: EngineSpec, source: Source, pending: list[Entry], weights: str | None
    ) -> None:
        """Returns when the first worker has loaded. All must have the model `weights`, or else the same as it."""
        self._cluster, self._spec, self._source, self._weights = cluster, spec, source, weights
        self._bad = [entry for entry in pending if not entry.key]
        self._shares = Shares([entry for entry in pending if entry.key], cluster.workers)
        self._strikes: Counter[int] = Counter()
        self._description: dict[str, Any] = {}
        self._dead: list[Stats] = []
        self._needs = ", ".join(f"{count} {kind}" for kind, count in cluster.needs.items())
        log.info("Starting workers: %d, each with %s.", cluster.workers, self._needs)
        self._members = [self._start(index, replaces=False, deaths=0) for index in range(cluster.workers)]
        while not self._description:
            self._listen()

    def run(self, record: Record) -> None:
        """Record each line once, as it finishes."""
        self._record = record
        for line in map(self._source.read, self._bad):
            if isinstance(line.content, RequestError):
                record(line, line.content)
        while any(self._shares.queues) or any(member.running for member in self._members):
            for member in self._members:
                if member.call is None:
                    self._feed(member)
            self._listen()

    def describe(self) -> dict[str, Any]:
        return self._description | {"cluster": {"workers": len(self._members), "restarts": len(self._dead)}}

    def stats(self) -> Stats:
        totals: Counter[str] = Counter()
        for stats in self._dead:
            totals.update(asdict(replace(stats, pool_pages=0, free_pages=0, running=0, waiting=0)))
        for member in self._members:
            totals.update(asdict(member.stats))
        # Workers compile at the same time, so the run has lost their mean and not their sum.
        return replace(Stats(**totals), compile_seconds=totals["compile_seconds"] / len(self._members))

    def _start(self, index: int, replaces: bool, deaths: int) -> _Member:
        remote = self._cluster.start()
        return _Member(index, remote, remote.call("host"), replaces, deaths)

    def _feed(self, member: _Member) -> None:
        queue = self._shares.queues[member.index]
        in_flight = sum(_requests(line) for _, line in member.running.values())
        # Only for empty seats: lines that wait in one engine's queue cannot move to another.
        if not queue and in_flight < member.seats:
            self._shares.refill(member.index, {other.index for other in self._members if not other.seats})

        def has_room() -> bool:
            if not queue or not member.running:
                return bool(queue)
            strikes = max(self._strikes[queue[0].number], self._strikes[next(iter(member.running))])
            return in_flight < (QUEUE_DEPTH * member.seats, member.seats, 1)[strikes]

        # A batch's worth at a time, since the worker hands back nothing while it renders new lines.
        lines: list[Line] = []
        while len(lines) < member.seats and has_room():
            entry = queue.popleft()
            lines.append(line := self._source.read(entry))
            member.running[entry.number] = entry, line
            in_flight += _requests(line)
        if member.running:
            member.call = member.remote.call("exchange", lines, not has_room())

    def _listen(self) -> None:
        calls = {member.call: member for member in self._members if member.call}
        placed = any(member.host for member in self._members)
        done, _ = wait(calls, None if placed else PLACEMENT_SECONDS, FIRST_COMPLETED)
        if not done:
            raise BatchError(
                f"The Ray cluster has had no {self._needs} free for a worker in {PLACEMENT_SECONDS} s: "
                "other jobs hold them, or their nodes are gone."
            )
        for call, member in calls.items():
            if call in done:
                member.call = None
                self._hear(member, call.exception() or call.result())

    def _hear(self, member: _Member, news: str | Loaded | Answers | BaseException) -> None:
        match news:
            case str():
                member.host, member.call = news, member.remote.call("load", self._spec)
            case Loaded():
                self._weights = self._weights or news.weights
                if news.weights != self._weights:
                    raise BatchError(f"{self._spec.location} on {member.host} differs from the run's other copies.")
                self._description = self._description or news.description
                member.seats = news.description["settings"]["max_sequences"]
            case Answers():
                member.stats = news.stats
                for number, result in news.results.items():
                    member.deaths = 0
                    self._strikes.pop(number, None)
                    self._record(member.running.pop(number)[1], result)
            # A replacement may only have come before its forerunner's memory was free, so it gets more tries.
            case IntentKVError() if not member.seats and not member.replaces:
                raise BatchError(f"A worker on {member.host} cannot load the model. {news}") from news
            case _:
                self._replace(member, news)

    def _replace(self, member: _Member, error: BaseException) -> None:
        member.remote.kill()
        cause = str(error) if isinstance(error, IntentKVError) else f"{type(error).__name__}: {error}"
        cause = " ".join(cause.split())
        if (deaths := member.deaths + 1) >= MAX_DEATHS:
            raise BatchError(f"A worker died {deaths} times in a row without finishing a line. {cause}") from error
        log.warning("Replacing a worker that died (unfinished lines: %d). %s", len(member.running), cause)
        self._strikes.update(member.running.keys())
        for entry, line in reversed(member.running.values()):
            if self._strikes[entry.number] == MAX_STRIKES:
                self._record(
                    line, RequestError(f"A worker died with only this line to run. {cause}", code="worker_died")
                )
                # The lines that went down with it are cleared, or each would run alone.
                for other in self._shares.queues[member.index]:
                    self._strikes.pop(other.number, None)
            else:
                self._shares.queues[member.index].appendleft(entry)
        self._dead.append(member.stats)
        self._members[member.index] = self._start(member.index, replaces=True, deaths=deaths)


def _requests(line: Line) -> int:
    return len(line.content.requests) if isinstance(line.content, Call) else 0
