"""Recorded sessions through the engine, turn by turn, with the recorded replies fed in."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any

from intentkv_jax.engine import Engine
from intentkv_jax.engine.probe import Probe
from train.traces import Rendered


def replay(engine: Engine, sessions: Sequence[Rendered], **request_fields: Any) -> Iterator[tuple[int, int, Probe]]:
    """(session, turn, probe) as they finish. A probe's hidden states begin one token before its reply.

    No more sessions are under way than can run at once: one that waited would lose its snapshot to the others.
    """
    running: dict[Future[Probe], tuple[int, int]] = {}

    def ask(index: int, turn: int) -> None:
        start, end = sessions[index].replies[turn]
        running[engine.probe(sessions[index].tokens[:end], hidden_from=start - 1, **request_fields)] = index, turn

    waiting = iter(range(len(sessions)))
    try:
        for index in islice(waiting, engine.limits.max_sequences):
            ask(index, 0)
        while running:
            finished = []
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, turn = running.pop(future)
                finished.append((index, turn, future.result()))
                if turn + 1 < len(sessions[index].replies):
                    ask(index, turn + 1)
                elif (following := next(waiting, None)) is not None:
                    ask(following, 0)
            yield from finished
    finally:
        for future in running:
            future.cancel()
