"""Metrics for regression. Where either side never varies, the correlation counts as 0."""

from typing import ClassVar

import numpy as np

from lmkit.metrics.base import Metric
from lmkit.registry import register_metric


@register_metric("pearson")
class Pearson(Metric):
    """Pearson's correlation with the mean of each example's references."""

    compares = "value"
    keys: ClassVar[tuple[str, ...]] = ("pearson",)

    def row(self, output: float, golds: list[float]) -> list[float]:
        return [output, float(np.mean(golds))]

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        varies = np.ptp(statistics, axis=0).all()
        return {self.keys[0]: 100 * float(np.corrcoef(statistics.T)[0, 1]) if varies else 0.0}


@register_metric("spearman")
class Spearman(Pearson):
    """Spearman's rank correlation."""

    keys = ("spearman",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        return super().summarise(np.stack([_ranks(column) for column in statistics.T], axis=1))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank. Ties share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - (sizes - 1) / 2)[groups]
