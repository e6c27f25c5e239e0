"""One label for a text, or for a pair of texts."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lmkit.criteria.class_weights import ClassWeightOptions
from lmkit.data.examples import Examples
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.results import Label
from lmkit.models.heads import bilstm_if
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, TaskState
from lmkit.tasks.common.confidence import (
    confidences,
    fit_temperature,
    least_confidence,
    likeliest,
    precision_curve,
)
from lmkit.tasks.common.labelled import LabelledSchema, gold_labels, label_names, label_numbers
from lmkit.tasks.common.sequence_level import SentenceOptions, SequenceLevelTask, SequenceState
from lmkit.tasks.common.windows import WindowOptions, pooled_outputs

UPDATES_A_CLASS = 50
"""A new head learns each class from that class' own examples, so more classes need more updates."""
_FEW_A_CLASS = 20


@dataclass(frozen=True)
class LabelOptions(WindowOptions):
    """Labels"""

    top_k: int | None = option(
        None,
        "Most labels in scores, or candidates for a mask. Default: all; 5 for a mask.",
        minimum=1,
    )


@dataclass(frozen=True)
class PrecisionOptions(LabelOptions):
    """Labels"""

    min_precision: float | None = option(
        None,
        "Leave out the least certain labels, so that this share of the others is right.",
        minimum=0,
        maximum=1,
    )


@dataclass(frozen=True)
class CalibrationOptions:
    """Classification and regression"""

    calibrate: bool = option(True, "Fit a classifier's probabilities to the validation set.")


@dataclass(frozen=True)
class ClassificationOptions(CalibrationOptions, SentenceOptions):
    """Classification and regression"""


@dataclass(frozen=True)
class ClassificationState(SequenceState):
    temperature: float = 1.0
    """It divides the logits."""
    precision_curve: list[list[float]] = field(default_factory=list)
    """As validation has measured it."""


def best_scores(names: list[str], probs: np.ndarray, count: int | None) -> dict[str, float]:
    """All in the model's order, or else so many with the best first."""
    order = np.argsort(-probs, kind="stable")[:count].tolist() if count else range(len(names))
    return {names[number]: float(probs[number]) for number in order}


class Labelling(SequenceLevelTask):
    """A task whose head has an output for each label."""

    def training_defaults(self) -> dict[str, Any]:
        return {"fewest_updates": UPDATES_A_CLASS * len(self.labels)}

    def heads(self) -> dict[str, int]:
        return {"classifier": len(self.labels)} | bilstm_if(self.options.bilstm)


@register_task("classification", "sentence-prediction")
class Classification(Labelling):
    Options: ClassVar[type] = ClassificationOptions
    PredictOptions: ClassVar[type] = PrecisionOptions
    State: ClassVar[type[TaskState]] = ClassificationState
    state: ClassificationState
    schema = LabelledSchema()
    criteria: ClassVar[tuple[str, ...]] = (
        "cross-entropy",
        "label-smoothed-cross-entropy",
        "auxiliary-lm",
    )
    metrics = ("accuracy", "f1", "matthews")
    compares = "label"
    answer = "label"
    advises_few_shot: ClassVar[bool] = True

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        listed = list(dataset_of(self.bundle.metadata.dataset).labels)
        known = self.labels if not listed or set(listed) == set(self.labels) else listed
        self.labels = label_names(train, known)
        if self.advises_few_shot and len(train["label"]) <= _FEW_A_CLASS * len(self.labels):
            log.info("with so few examples a class, --task few-shot may do better")

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self.inputs(columns, label_numbers(columns, self.labels))

    def class_weights(self, train: Columns, options: ClassWeightOptions) -> np.ndarray:
        counts = np.bincount(label_numbers(train, self.labels), minlength=len(self.labels))
        return options.among_classes(self.labels, counts)

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        asked, least = self.predict_options or PrecisionOptions(), 0.0
        if asked.min_precision:
            if self.other_members:
                raise LmkitError("--min-precision was measured for one --model, not for several")
            least = least_confidence(self.state.precision_curve, asked.min_precision)
        temperatures = {x.model: ClassificationState.of(x).temperature for x in self.other_members}

        def probs(model: Model, rows: Tensor, counts: np.ndarray) -> Tensor:
            logits = self.head(model, rows, len(counts)).float()
            return (logits / temperatures.get(model, self.state.temperature)).softmax(1)

        return [
            {
                "label": self.labels[each.argmax()] if each.max() >= least else None,
                "scores": best_scores(self.labels, each, asked.top_k),
            }
            for each in pooled_outputs(engine, self.inputs(columns), self.pool, probs)
        ]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """Also calibrates the model, and measures its precision. Both are saved with it."""
        logits, numbers = np.array(self.head_outputs(columns, engine, likeliest), float).swapaxes(
            0, 1
        )
        is_gold = numbers == np.array(label_numbers(columns, self.labels))[:, None]
        temperature = fit_temperature(logits, is_gold) if self.options.calibrate else 1.0
        confidence = confidences(logits, temperature)
        curve = precision_curve(confidence, is_gold[:, 0])
        self.state = replace(self.state, temperature=temperature, precision_curve=curve)
        best = (self.labels[int(number)] for number in numbers[:, 0])
        return list(map(Label.of, best, confidence.tolist())), self.references(columns)

    def references(self, columns: Columns) -> list[list[Any]]:
        return gold_labels(columns, self.labels)
