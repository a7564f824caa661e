"""The progress bar."""

import sys
from typing import Any

from tqdm import tqdm


def progress(*args: Any, **options: Any) -> tqdm:
    """A tqdm bar that redraws seldom when it goes to a log file."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(*args, mininterval=interval, maxinterval=30, miniters=1, smoothing=0, **options)
