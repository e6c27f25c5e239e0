"""Tests of whether two scores differ by more than chance: over examples, and over seeds."""

from collections.abc import Sequence
from statistics import fmean, variance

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


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Welch's two-sided t-test of two methods' scores, each from at least two seeds."""
    import mpmath  # Imported here, as few commands need it.

    gap, sides = fmean(first) - fmean(second), (first, second)
    errors = [variance(scores) / len(scores) for scores in sides]
    if not sum(errors):
        return float(not gap)
    freedom = sum(errors) ** 2 / sum(
        error**2 / (len(scores) - 1) for error, scores in zip(errors, sides, strict=True)
    )
    limit = freedom / (freedom + gap**2 / sum(errors))
    return float(mpmath.betainc(freedom / 2, 0.5, 0, limit, regularized=True))
