"""Metrics for classification, with one label for each input or with any number."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from lmkit.errors import unknown
from lmkit.metrics.base import Metric, f_score
from lmkit.options import option
from lmkit.registry import register_metric

_POSITIVE = ("1", "true", "yes", "positive", "pos")


class _LabelMetric(Metric):
    """A single-label metric. Its statistics are each example's predicted and gold label ids."""

    compares = "label"

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.numbers: dict[str, int] = {}
        self.gold_labels: set[str] = set()

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        pairs = [
            (output, output if output in golds else golds[0])
            for output, golds in zip(outputs, references, strict=True)
        ]
        self.gold_labels.update(gold for _, gold in pairs)
        number = self.numbers.setdefault
        return np.array([[number(label, len(self.numbers)) for label in pair] for pair in pairs])

    def label_counts(self, statistics: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each label: how often it was right, predicted, and gold."""
        predicted, gold = statistics.T
        parts = (gold[predicted == gold], predicted, gold)
        return tuple(np.bincount(part, minlength=len(self.numbers)).astype(float) for part in parts)


@register_metric("accuracy")
class Accuracy(_LabelMetric):
    """The share of outputs that equal one of their references."""

    keys = ("accuracy",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        return {"accuracy": 100 * float(np.mean(statistics[:, 0] == statistics[:, 1]))}


@dataclass(frozen=True)
class F1Options:
    """F1"""

    positive_label: str | None = option(
        None,
        "The label to take F1 of. Default: 1, true, yes or positive where there are two labels; "
        "else the mean over all labels.",
    )


@register_metric("f1")
class F1(_LabelMetric):
    """F1 of the positive label, or else the macro average over all labels."""

    Options = F1Options
    keys = ("f1",)

    def _positive(self) -> str | None:
        if chosen := self.options.positive_label:
            if chosen not in self.numbers:
                raise unknown("--positive-label", chosen, self.numbers)
            return chosen
        usual = [label for label in self.numbers if str(label).lower() in _POSITIVE]
        return usual[0] if len(usual) == 1 and len(self.gold_labels | {*usual}) <= 2 else None

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        scores = np.array(
            [f_score(*each) for each in zip(*self.label_counts(statistics), strict=True)]
        )
        positive = self._positive()
        # A label that only another system, or an earlier validation, has written does not count.
        # Nor does the empty one of an input that `--min-precision` has left for a person.
        given = np.setdiff1d(statistics, [self.numbers.get("", -1)])
        counted = self.numbers[positive] if positive else given
        return {"f1": 100 * float(scores[counted].mean())}

    def notes(self) -> dict[str, str]:
        positive = self._positive()
        return {"f1_of": f"the label {positive}" if positive else "all labels (macro average)"}


@register_metric("matthews", "mcc")
class Matthews(_LabelMetric):
    """Matthews' correlation coefficient, for any number of labels."""

    keys = ("matthews",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        right, predicted, gold = self.label_counts(statistics)
        count = float(len(statistics))
        spread = (count**2 - predicted @ predicted) * (count**2 - gold @ gold)
        covariance = right.sum() * count - predicted @ gold
        return {"matthews": 100 * float(covariance / spread**0.5) if spread else 0.0}


class _LabelSetMetric(Metric):
    """A metric of sets of labels. Its statistics number each example's predicted and gold set."""

    compares, also_compares = "labels", ("label",)

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self._numbers: dict[frozenset[str], int] = {}

    def row(self, output: Any, golds: list[Any]) -> list[float]:
        sides = ([x] * bool(x) if isinstance(x, str) else x for x in (output, golds[0]))
        return [self._numbers.setdefault(frozenset(x), len(self._numbers)) for x in sides]

    def label_counts(self, statistics: np.ndarray) -> list[tuple[int, int, int]]:
        """For each label: how often it was right, predicted, and gold."""
        sets = list(self._numbers)
        triples = [(sets[a] & sets[b], sets[a], sets[b]) for a, b in statistics.tolist()]
        right, found, gold = (Counter(x for each in triples for x in each[n]) for n in range(3))
        return [(right[label], found[label], gold[label]) for label in sorted(found | gold)]


@register_metric("micro-f1")
class MicroF1(_LabelSetMetric):
    """F1 of the counts summed over all labels."""

    keys = ("micro_f1",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        totals = np.sum([(0, 0, 0), *self.label_counts(statistics)], 0).tolist()
        return {"micro_f1": 100 * f_score(*totals)}


@register_metric("macro-f1")
class MacroF1(_LabelSetMetric):
    """The mean of each label's F1."""

    keys = ("macro_f1",)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        return {
            "macro_f1": 100 * fmean([f_score(*x) for x in self.label_counts(statistics)] or [0])
        }
