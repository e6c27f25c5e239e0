"""Any number of labels for a text, or for a pair of texts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from lmkit.criteria.class_weights import ClassWeightOptions
from lmkit.data.examples import Examples
from lmkit.data.store import Columns, Ragged
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.label_sets import read_label_sets
from lmkit.io.readers.records import Labelled
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction
from lmkit.tasks.common.confidence import likeliest
from lmkit.tasks.common.labelled import LabelledSchema, label_names, label_numbers
from lmkit.tasks.common.sequence_level import SequenceState
from lmkit.tasks.finetuning.classification import Labelling, LabelOptions, best_scores

_ENOUGH_FOR_ITS_OWN = 20
"""With fewer examples of a label, a threshold tuned for it alone would fit their noise."""


class LabelSetSchema(LabelledSchema):
    def read(self, inputs: Inputs) -> Iterator[Labelled]:
        if inputs.answers == "ignored":
            yield from super().read(inputs)
            return
        for number, (where, texts, labels) in enumerate(read_label_sets(inputs, with_texts=True)):
            inputs.counts.update(["examples", *["of them with no label"] * (not labels)])
            yield Labelled(texts, json.dumps(labels), str(number), where)

    def labels_of(self, record: Labelled) -> tuple[str, ...]:
        return tuple(map(folded, json.loads(record.label or "[]")))


@dataclass(frozen=True)
class ThresholdOptions(LabelOptions):
    """Labels"""

    threshold: float | None = option(
        None,
        "For multi-label: the least score of a label that is given. Default: as tuned.",
        minimum=0,
        maximum=1,
    )


def _sets(columns: Columns) -> list[list[str]]:
    return [json.loads(text) for text in columns["label"].texts()]


def _one_by_one(sets: list[list[str]]) -> Columns:
    return {"label": Ragged.of_texts([label for labels in sets for label in labels])}


def threshold_for_f1(scores: np.ndarray, truths: np.ndarray, total: int | None = None) -> float:
    """The one with the highest F1, halfway between the scores on either side of it.

    `total` counts the true labels, if some of them are not among those that are given.
    """
    if not truths.any():
        return 0.5
    order = np.argsort(-scores.ravel(), kind="stable")
    ranked = np.append(scores.ravel()[order], 0)
    f1 = (
        2
        * truths.ravel()[order].cumsum()
        / (np.arange(1, len(order) + 1) + (total or truths.sum()))
    )
    best = (f1 * (ranked[:-1] > ranked[1:])).argmax()
    return float(ranked[best] + ranked[best + 1]) / 2


@dataclass(frozen=True)
class _Truths:
    """Each row's labels as marks among all of them, made when they are asked for."""

    numbers: Ragged
    count: int

    def __getitem__(self, row: int) -> np.ndarray:
        return np.isin(np.arange(self.count), self.numbers[row])


@dataclass(frozen=True)
class MultiLabelState(SequenceState):
    thresholds: list[float] = field(default_factory=list)
    """The least score of each label that is given, as tuned in validation."""


@register_task("multi-label")
class MultiLabel(Labelling):
    PredictOptions = ThresholdOptions
    State = MultiLabelState
    state: MultiLabelState
    schema = LabelSetSchema()
    criteria = ("binary-cross-entropy",)
    metrics = ("micro-f1", "macro-f1")
    compares = "labels"

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        if not any(sets := _sets(train)):
            raise LmkitError("no training example has a label; check --label-column")
        self.labels = label_names(_one_by_one(sets), self.labels)

    def _label_numbers(self, columns: Columns) -> Ragged:
        sets = _sets(columns)
        numbers = label_numbers(_one_by_one(sets), self.labels)
        return Ragged(np.array(numbers, int), np.cumsum([0, *map(len, sets)]))

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        count = len(self.labels)
        return self.inputs(columns, _Truths(self._label_numbers(columns), count))

    def class_weights(self, train: Columns, options: ClassWeightOptions) -> np.ndarray:
        numbers = self._label_numbers(train)
        counts = np.bincount(numbers.values, minlength=len(self.labels))
        return options.of_positives(self.labels, counts, len(numbers))

    def _named(self, numbers: np.ndarray) -> list[str]:
        return [self.labels[number] for number in np.unique(numbers)]

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        names, asked = self.labels, self.predict_options or ThresholdOptions()
        tuned = self.state.thresholds or 0.5
        least = np.array(tuned if asked.threshold is None else asked.threshold)
        return [
            {
                "labels": self._named(np.flatnonzero(probs >= least)),
                "scores": best_scores(names, probs, asked.top_k),
            }
            for probs in self.head_outputs(columns, engine, lambda logits: logits.float().sigmoid())
        ]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """Also tunes the thresholds, which are saved with the checkpoint."""
        found = torch.from_numpy(np.array(self.head_outputs(columns, engine, likeliest)))
        scores, numbers = found[:, 0].sigmoid().double().numpy(), found[:, 1].numpy()
        numbers, golds = numbers.astype(int), self._label_numbers(columns)
        truths = np.array([np.isin(each, golds[row]) for row, each in enumerate(numbers)])
        totals = np.bincount(golds.values, minlength=len(self.labels))
        thresholds = np.full(len(totals), threshold_for_f1(scores, truths, totals.sum()))
        for label in np.flatnonzero(totals >= _ENOUGH_FOR_ITS_OWN):
            own = numbers == label
            thresholds[label] = threshold_for_f1(scores[own], truths[own], totals[label])
        self.state = replace(self.state, thresholds=thresholds.tolist())
        given = [
            self._named(x[own >= thresholds[x]]) for x, own in zip(numbers, scores, strict=True)
        ]
        return given, [[self._named(golds[row])] for row in range(len(golds))]
