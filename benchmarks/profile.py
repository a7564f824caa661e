"""Where a GPU's time goes."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

KINDS = {"matrix products": r"nvjet|gemm|gemv|cutlass|splitK", "attention": r"attend_item", "other Pallas": r"mosaic"}


class Launch(NamedTuple):
    start: float
    end: float
    kernel: str
    program: str


def trace(work: Callable[[], object]) -> list[Launch]:
    """Do this last in a process: with jax 0.11.2, the CUDA context can fail soon after a trace ends."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    return sorted(
        Launch(event.start_ns, event.end_ns, event.name, str(dict(event.stats).get("hlo_module", "")))
        for plane in data.planes
        for line in plane.lines
        if plane.name.startswith("/device:GPU") and "Compute" in line.name
        for event in line.events
    )


def profile(work: Callable[[], object]) -> dict[str, float]:
    """Shares of the time. `idle` includes both waits for the host and the gaps between kernels."""
    launches, spent = trace(work), Counter[str]()
    for start, end, kernel, program in launches:
        kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, kernel))
        spent["scoring" if "score" in program else next(kinds, "small kernels")] += end - start
    total = launches[-1].end - launches[0].start
    return {kind: time / total for kind, time in spent.items()} | {"idle": 1 - spent.total() / total}
