"""Feeding lines to the engine, a bounded number at a time."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from intentkv_jax.errors import IntentKVError, RequestError
from intentkv_jax.reply import Reply
from intentkv_jax.request import Request
from serve.api import Call, build_body
from serve.batch.source import Line

if TYPE_CHECKING:
    from intentkv_jax.engine import Engine

type Record = Callable[[Line, dict[str, Any] | RequestError], None]

# A session's later turns wait in the engine for its earlier ones, so the queue reaches well past the batch.
QUEUE_DEPTH = 8


@dataclass(eq=False)
class _Job:
    line: Line
    call: Call
    futures: list[Future[Reply]]
    unfinished: int = 0


def run_lines(engine: "Engine", lines: Iterable[Line], record: Record) -> None:
    """Record each line once, as it finishes. If the engine fails, raise, and record no unfinished line."""
    limit = QUEUE_DEPTH * (engine.settings.max_sequences or 1)
    finished: SimpleQueue[tuple[_Job, Future[Reply]]] = SimpleQueue()
    in_flight = 0

    def notify(job: _Job, future: Future[Reply]) -> None:
        finished.put((job, future))

    def collect(down_to: int) -> None:
        nonlocal in_flight
        while in_flight > down_to or not finished.empty():
            job, _ = finished.get()
            in_flight -= 1
            job.unfinished -= 1
            if job.unfinished:
                continue
            try:
                replies = [future.result() for future in job.futures]
            except RequestError as error:
                record(job.line, error)
            else:
                record(job.line, build_body(job.call, replies, engine.chat.token_bytes))

    for line in lines:
        if isinstance(line.content, RequestError):
            record(line, line.content)
            continue
        job = _Job(line, line.content, [])
        try:
            for request in job.call.requests:
                job.futures.append(_submit(engine, request))
        except RequestError as error:
            for future in job.futures:
                future.cancel()
            record(line, error)
            continue
        job.unfinished = len(job.futures)
        in_flight += job.unfinished
        for future in job.futures:
            future.add_done_callback(partial(notify, job))
        collect(down_to=limit - 1)
    collect(down_to=0)


def _submit(engine: "Engine", request: Request) -> Future[Reply]:
    try:
        return engine.submit(request)
    except IntentKVError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        # Rendering fails in the same way on every run, so this line would otherwise block the batch for good.
        raise RequestError(f"The request could not be prepared: {error!r:.200}", code="internal_error") from error
