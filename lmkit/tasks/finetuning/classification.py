"""One label for a text, or for a pair of texts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lmkit.data.examples import Examples
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.io.readers.datasets import dataset_of
from lmkit.models.heads import bilstm_if
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction
from lmkit.tasks.common.labelled import LabelledSchema, gold_labels, label_names, label_numbers
from lmkit.tasks.common.sequence_level import SequenceLevelTask
from lmkit.tasks.common.windows import WindowOptions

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
    PredictOptions: ClassVar[type] = LabelOptions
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

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        names = self.labels
        found = self.head_outputs(columns, engine, lambda logits: logits.float().softmax(1))
        scores = [
            best_scores(names, probs, self.predict_options and self.predict_options.top_k)
            for probs in found
        ]
        best = (names[probs.argmax()] for probs in found)
        return [{"label": label, "scores": each} for label, each in zip(best, scores, strict=True)]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """Without the scores, which would take memory for each row and each class."""
        names = self.labels
        best = self.head_outputs(columns, engine, lambda x: x.argmax(1))
        return [names[int(number)] for number in best], self.references(columns)

    def references(self, columns: Columns) -> list[list[Any]]:
        return gold_labels(columns, self.labels)
