"""A Ray cluster: how many workers it has room for, and calls to them. No other module knows of Ray."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from intentkv_jax.api.settings import Settings
from serve.batch.errors import BatchError
from serve.batch.worker import ClusterWorker

CONNECT_SECONDS = 5
# Ray reads these when it is imported.
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder, data and all, and install an environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Its own retries on a dead address take minutes.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": str(CONNECT_SECONDS),
}
# On the CPU, an engine's pool takes up to a quarter of the memory that is free when it starts.
MOST_AUTOMATIC_POOLS = 2


class Remote:
    """A `ClusterWorker` somewhere on the cluster."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, method: str, *args: Any) -> Future[Any]:
        """The future fails with what the method raised, or with Ray's error if the process is gone."""
        from ray.exceptions import RayTaskError

        outcome: Future[Any] = Future()

        def settle(future: Future[Any]) -> None:
            if error := future.exception():
                outcome.set_exception(error.cause if isinstance(error, RayTaskError) else error)
            else:
                outcome.set_result(future.result())

        getattr(self._actor, method).remote(*args).future().add_done_callback(settle)
        return outcome

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)


class Cluster:
    def __init__(self, workers: int, needs: dict[str, int]) -> None:
        self.workers, self.needs = workers, needs

    def start(self) -> Remote:
        import ray

        actor_class = ray.remote(ClusterWorker).options(
            num_cpus=self.needs.get("CPU", 0),
            num_gpus=self.needs.get("GPU", 0),
            resources={name: count for name, count in self.needs.items() if name == "TPU"},
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        )
        return Remote(actor_class.remote())


@contextmanager
def connect(address: str, workers: int | None, settings: Settings) -> Iterator[Cluster]:
    """Leaving ends the workers, and so does this process's death."""
    if address != "auto":
        _check_reachable(address)
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        import ray
    except ImportError:
        raise BatchError('--ray needs Ray, which is an extra: install it with pip install ".[ray]".') from None
    try:
        try:
            # Workers import from the working folder first, where a user's train.py or serve.py would hide ours.
            with chdir(Path(__file__).parents[2]):
                ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            cause = str(error.__cause__ or error).strip().splitlines()[-1]
            raise BatchError(f"Cannot join the Ray cluster at {address}: {cause}") from error
        yield plan([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, settings)
    finally:
        ray.shutdown()


def plan(nodes: Sequence[Mapping[str, float]], workers: int | None, settings: Settings) -> Cluster:
    """One worker for each group of accelerators in a node. With none, one for each node, since XLA uses every core."""
    kind = next((kind for kind in ("GPU", "TPU") if any(node.get(kind) for node in nodes)), "CPU")
    counts = [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1]
    size = 1 if kind == "CPU" else settings.tensor_parallel_size
    room = sum(count // size for count in counts)
    workers = workers or max(len(counts) if kind == "CPU" else room, 1)
    if workers > room:
        raise BatchError(
            f"The Ray cluster has room for {room} workers, not {workers}: each needs {size} {kind} on one node, "
            f"and the nodes have {', '.join(map(str, counts)) or 'none'}."
        )
    if kind == "TPU" and size not in (1, 2, 4, 8):
        raise BatchError(f"Ray gives a worker 1, 2, 4 or 8 TPU chips, not {size}.")
    if kind == "CPU":
        size = max(size for size in range(1, max(counts) + 1) if sum(count // size for count in counts) >= workers)
        if settings.kv_memory is None and (sharing := min(max(counts) // size, workers)) > MOST_AUTOMATIC_POOLS:
            raise BatchError(
                f"Give --kv-memory: {sharing} workers may share a node, and each would take its free memory."
            )
    return Cluster(workers, {kind: size})


def _check_reachable(address: str) -> None:
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 2**16):
        raise BatchError(f"--ray takes auto, or the HOST:PORT that `ray start --head` prints, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise BatchError(f"Cannot reach a Ray cluster at {address}: {error}.") from error
