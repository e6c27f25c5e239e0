"""Metrics for inputs that have any number of labels."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from lmkit.metrics.base import Metric, f_score
from lmkit.registry import register_metric


class _LabelSetMetric(Metric):
    """Its statistics are each example's predicted and gold set, as numbers."""

    compares = "labels"

    def __init__(self, options: Any = None, device: str | None = None) -> None:
        super().__init__(options)
        self._numbers: dict[frozenset[str], int] = {}

    def row(self, output: list[str], golds: list[list[str]]) -> list[float]:
        number = self._numbers.setdefault
        return [number(frozenset(labels), len(self._numbers)) for labels in (output, golds[0])]

    def tallies(self, statistics: np.ndarray) -> list[tuple[int, int, int]]:
        """For each label: how often it was right, predicted, and gold."""
        sets = list(self._numbers)
        triples = [(sets[a] & sets[b], sets[a], sets[b]) for a, b in statistics.tolist()]
        right, found, gold = (Counter(x for each in triples for x in each[n]) for n in range(3))
        return [(right[label], found[label], gold[label]) for label in sorted(found | gold)]


@register_metric("micro-f1")
class MicroF1(_LabelSetMetric):
    keys = ("micro_f1",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        totals = np.sum([(0, 0, 0), *self.tallies(statistics)], 0).tolist()
        return {"micro_f1": 100 * f_score(*totals)}


@register_metric("macro-f1")
class MacroF1(_LabelSetMetric):
    keys = ("macro_f1",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        return {"macro_f1": 100 * fmean([f_score(*x) for x in self.tallies(statistics)] or [0])}
