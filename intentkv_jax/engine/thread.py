"""The thread that steps the engine, and the only way into it."""

import logging
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from intentkv_jax.api.errors import EngineStoppedError
from intentkv_jax.engine.core import EngineCore
from intentkv_jax.engine.generation import Generation

logger = logging.getLogger("intentkv")


class _Closed(Exception):
    pass


class EngineThread:
    """Runs jobs between steps. Once it stops, for any reason, every request fails instead of hanging."""

    def __init__(self, core: EngineCore) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[EngineCore], object], Future | None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._reason: str | None = None
        self.stopped: Future[BaseException | None] = Future()
        self.stopped.set_running_or_notify_cancel()  # So that nobody can cancel it.
        self._thread = threading.Thread(target=self._run, args=(core,), name="intentkv", daemon=True)
        self._thread.start()

    def submit(self, generation: Generation) -> None:
        sequence = generation.sequence

        def drop_if_cancelled(future: Future) -> None:
            if future.cancelled():
                self._jobs.put((lambda core: core.remove(sequence), None))

        generation.future.add_done_callback(drop_if_cancelled)
        self._put(partial(EngineCore.add, generation=generation), generation.future)

    def call[T](self, job: Callable[[EngineCore], T]) -> T:
        """Run `job` between two steps, and wait for its result."""
        future: Future[T] = Future()
        self._put(lambda core: future.set_result(job(core)), future)
        return future.result()

    def close(self) -> None:
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            if self.stopped.done() and (error := self.stopped.result()):
                traceback.clear_frames(error.__traceback__)  # Their variables hold the pool.

    def _put(self, job: Callable[[EngineCore], object], future: Future) -> None:
        with self._lock:
            if self._reason:
                raise EngineStoppedError(self._reason)
            self._jobs.put((job, future))

    def _run(self, core: EngineCore) -> None:
        reason, cause, job = "The engine is closed.", None, None
        try:
            while True:
                # Only the jobs that are here now, so that a stream of new ones cannot hold up the step.
                for _ in range(self._jobs.qsize() or core.idle):
                    if (job := self._jobs.get()) is None:
                        raise _Closed
                    job[0](core)
                if not core.idle:
                    core.step()
        except _Closed:
            pass
        except BaseException as error:  # A panic in a Rust library is no Exception.
            logger.debug("The engine has stopped.", exc_info=True)
            reason, cause = f"The engine has stopped: {type(error).__name__}: {error}", error
        with self._lock:
            self._reason = reason
        self.stopped.set_result(cause)
        jobs = [job, *(self._jobs.get() for _ in range(self._jobs.qsize()))]
        futures = [generation.future for generation in core.generations.values()]
        for future in {*futures, *(job[1] for job in jobs if job and job[1])}:
            if not future.done() and future.set_running_or_notify_cancel():
                stopped = EngineStoppedError(reason)
                stopped.__cause__ = cause
                future.set_exception(stopped)
