"""Which worker runs which lines.

Each worker has a stretch of the sorted lines, so neighbours meet in one prefix cache. A worker that runs out takes the
far half of the longest stretch. Cuts fall between sessions, where the lines on either side have least in common.
"""

from collections import deque
from collections.abc import Container, Sequence

from serve.batch.order import common_pieces, continues
from serve.batch.source import Entry


class WorkQueues:
    def __init__(self, entries: Sequence[Entry], workers: int) -> None:
        """`entries` are in order, and none is a bad line."""
        self.queues: list[deque[Entry]] = []
        start = 0
        for left in range(workers, 0, -1):
            cut = _find_cut(entries[start:], (len(entries) - start) // left) if left > 1 else None
            end = len(entries) if cut is None else start + cut
            self.queues.append(deque(entries[start:end]))
            start = end

    def refill(self, worker: int, absent: Container[int]) -> None:
        """`absent` workers have no engine now, so even the session that they would run next may be taken."""
        for other, queue in sorted(enumerate(self.queues), key=lambda pair: -len(pair[1])):
            cut = _find_cut(list(queue), len(queue) // 2)
            if queue and (cut is not None or other in absent):
                taken = [queue.pop() for _ in range(len(queue) - (cut or 0))]
                self.queues[worker].extend(reversed(taken))
                return


def _find_cut(entries: Sequence[Entry], target: int) -> int | None:
    """The start of a session near `target`. None if the entries are all one session."""
    keys = [entry.key for entry in entries if entry.key]
    starts = [at for at in range(1, len(keys)) if not continues(keys[at - 1], keys[at])]
    if near := [at for at in starts if abs(at - target) <= target // 4]:
        return min(near, key=lambda at: (common_pieces(keys[at - 1], keys[at]), abs(at - target)))
    return min(starts, key=lambda at: abs(at - target), default=None)
