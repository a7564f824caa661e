"""Spreads jobs over devices, each with its own copy of the model and its own thread."""

import threading
from collections.abc import Callable, Iterator, Sequence

import jax

from intentkv_jax.model import Decoder


def spread[Job, Worker](
    decoder: Decoder,
    devices: Sequence[jax.Device],
    jobs: Iterator[Job],
    start: Callable[[Decoder], Worker],
    run: Callable[[Worker, Job], None],
) -> None:
    """A device takes the next job when it is free, so only one job a device is ever held.

    `start` makes a device's worker, when it gets its first job. After a failure no job begins, and the error is
    raised once those that run have ended.
    """
    lock = threading.Lock()
    failures: list[BaseException] = []

    def take() -> Job | None:
        with lock:
            return None if failures else next(jobs, None)

    def serve(device: jax.Device) -> None:
        worker = None
        try:
            with jax.default_device(device):
                while (job := take()) is not None:
                    if worker is None:
                        worker = start(jax.device_put(decoder, device))
                    run(worker, job)
        except BaseException as failure:
            failures.append(failure)

    others = [threading.Thread(target=serve, args=(device,)) for device in devices[1:]]
    for thread in others:
        thread.start()
    # Only this thread hears Ctrl-C. With one device, it then stops at once and not at a job's end.
    serve(devices[0])
    for thread in others:
        thread.join()
    if failures:
        raise failures[0]
