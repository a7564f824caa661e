"""A mean with its bootstrap interval."""

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
PERCENTILES = (2.5, 97.5)


def estimate(sums: ArrayLike, counts: ArrayLike = 1) -> tuple[float | None, list[float] | None]:
    """Σ sums / Σ counts, and its 95% interval. Each entry is one unit to resample, such as a session.

    The seed is fixed, so all the figures of a run are taken over the same resamples. One unit has no interval.
    """
    top, bottom = np.broadcast_arrays(np.asarray(sums, float), np.asarray(counts, float))
    if not bottom.any():
        return None, None
    mean = float(top.sum() / bottom.sum())
    if np.count_nonzero(bottom) == 1:
        return mean, None
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(top), size=len(top)) for _ in range(RESAMPLES))
    means = [top[draw].sum() / count for draw in draws if (count := bottom[draw].sum())]
    return mean, np.percentile(means, PERCENTILES).tolist()
