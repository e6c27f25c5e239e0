"""A test of whether two systems' scores differ by more than chance."""

import numpy as np

from lmkit.metrics.base import Metric


def p_values(
    metric: Metric, first: np.ndarray, second: np.ndarray, trials: int
) -> dict[str, float]:
    """A paired, two-sided approximate randomisation test on the two systems' statistics.

    If they were equally good, swapping their outputs for an example would change nothing.
    """

    def gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        ours, theirs = metric.summarise(one), metric.summarise(other)
        return np.array([abs(ours[key] - theirs[key]) for key in ours])

    observed, rng = gaps(first, second), np.random.default_rng(0)
    as_large = np.zeros(len(observed))
    for _ in range(trials):
        swapped = rng.random((len(first), 1)) < 0.5
        mixed = np.where(swapped, second, first), np.where(swapped, first, second)
        as_large += gaps(*mixed) >= observed - 1e-9
    return dict(zip(metric.summarise(first), ((as_large + 1) / (trials + 1)).tolist(), strict=True))
