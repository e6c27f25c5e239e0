"""One label for a text, or for a pair of texts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lmkit.data.examples import Examples
from lmkit.data.store import Columns
from lmkit.inference.engine import Engine
from lmkit.models.model import bilstm_if
from lmkit.options import option
from lmkit.progress import log
from lmkit.readers.datasets import dataset_of
from lmkit.registry import register_task
from lmkit.tasks.labelled import (
    LabelledSchema,
    gold_labels,
    label_names,
    label_numbers,
)
from lmkit.tasks.lengths import LengthOptions
from lmkit.tasks.roles import Prediction
from lmkit.tasks.whole_input import WholeInput, WindowOptions

UPDATES_A_CLASS = 50
"""A new head learns each class from that class' own examples, so more classes need more updates."""
_FEW_A_CLASS = 20


@dataclass(frozen=True)
class TopOptions(LengthOptions):
    """Labels"""

    top_k: int | None = option(
        None,
        "Most labels in scores, or candidates for a mask. Default: all; 5 for a mask.",
        minimum=1,
    )


@dataclass(frozen=True)
class LabelOptions(TopOptions, WindowOptions):
    """Labels"""


def best_scores(names: list[str], shares: np.ndarray, count: int | None) -> dict[str, float]:
    """All in the model's order, or else so many with the best first."""
    order = np.argsort(-shares, kind="stable")[:count].tolist() if count else range(len(names))
    return {names[number]: float(shares[number]) for number in order}


class Labelling(WholeInput):
    """A task whose head has an output for each label."""

    def training_defaults(self) -> dict[str, Any]:
        return {"fewest_updates": UPDATES_A_CLASS * len(self.bundle.trained_for.labels)}

    def heads(self) -> dict[str, int]:
        return {"classifier": len(self.bundle.trained_for.labels)} | bilstm_if(self.options.bilstm)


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
        trained_for = self.bundle.trained_for
        listed = list(dataset_of(trained_for.dataset).labels)
        known = (
            trained_for.labels if not listed or set(listed) == set(trained_for.labels) else listed
        )
        trained_for.labels = label_names(train, known)
        if self.advises_few_shot and len(train["label"]) <= _FEW_A_CLASS * len(trained_for.labels):
            log.info("with so few examples a class, --task few-shot may do better")

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self.inputs(columns, label_numbers(columns, self.bundle.trained_for.labels))

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        names = self.bundle.trained_for.labels
        found = self.answers(columns, engine, lambda logits: logits.float().softmax(1))
        scores = [best_scores(names, shares, self.asked and self.asked.top_k) for shares in found]
        best = (names[shares.argmax()] for shares in found)
        return [{"label": label, "scores": each} for label, each in zip(best, scores, strict=True)]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """Without the scores, which would take memory for each row and each class."""
        names, best = (
            self.bundle.trained_for.labels,
            self.answers(columns, engine, lambda x: x.argmax(1)),
        )
        return [names[int(number)] for number in best], self.references(columns)

    def references(self, columns: Columns) -> list[list[Any]]:
        return gold_labels(columns, self.bundle.trained_for.labels)
