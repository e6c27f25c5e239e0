"""Metrics for a classifier's confidence, and for one that may leave a label out."""

from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.metrics.base import Metric
from lmkit.registry import register_metric

_BINS = 15


@register_metric("calibration-error", "ece")
class CalibrationError(Metric):
    """The expected calibration error: the mean gap between confidence and accuracy, over bins."""

    compares = "label"
    keys = ("calibration_error",)

    def row(self, output: Any, golds: list[str]) -> list[float]:
        if getattr(output, "confidence", None) is None:
            raise LmkitError("calibration-error needs each label's score, as `predict` writes it")
        return [output.confidence, output in golds, bool(output)]

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        confidence, is_right, _ = statistics[statistics[:, 2] > 0].T
        bins = np.ceil(confidence * _BINS).astype(int)
        gaps = np.abs(np.bincount(bins, confidence - is_right))
        return {"calibration_error": 100 * float(gaps.sum()) / max(len(bins), 1)}


@register_metric("coverage")
class Coverage(Metric):
    """The share of inputs that got a label, and the share of those labels that are right."""

    compares = "label"
    keys = ("coverage", "precision_of_given")

    def row(self, output: str, golds: list[str]) -> list[float]:
        return [bool(output), output in golds]

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        given, right = statistics.sum(0).tolist()
        return dict(
            zip(
                self.keys, (100 * given / len(statistics), 100 * right / max(given, 1)), strict=True
            )
        )
