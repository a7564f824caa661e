"""Progress bars."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from tqdm import tqdm


def progress(*args: Any, **options: Any) -> tqdm:
    """A tqdm bar that redraws seldom when it goes to a log file."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(*args, mininterval=interval, maxinterval=30, miniters=1, smoothing=0, **options)


class SilentBar(tqdm):
    """For a library that would draw a bar of its own. It draws nothing, and passes its count to `report`."""

    def __init__(self, report: Callable[[float], object] = lambda _: None, **options: Any) -> None:
        super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)
        self._report = report

    def update(self, n: float = 1) -> None:
        self.n += n
        self._report(self.n)


class SharedProgress:
    """One bar for the parts of a job, which a library runs on several threads."""

    def __init__(self, **options: Any) -> None:
        self._bar = progress(**options)

    def part(self) -> Callable[..., SilentBar]:
        """Stands in for the class `tqdm`. A part that makes several bars, or starts again, counts by its furthest."""
        furthest = 0.0

        def report(count: float) -> None:
            nonlocal furthest
            with self._bar.get_lock():
                self._bar.update(max(count - furthest, 0))
                furthest = max(count, furthest)

        return partial(SilentBar, report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
