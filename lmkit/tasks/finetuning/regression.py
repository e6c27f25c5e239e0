"""One number for a text, or for a pair of texts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from lmkit.data.examples import Batch, Examples
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.models.heads import bilstm_if
from lmkit.models.model import Model
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction
from lmkit.tasks.common.labelled import LabelledSchema, numeric_labels
from lmkit.tasks.common.sequence_level import SequenceLevelTask, SequenceState


@dataclass(frozen=True)
class RegressionState(SequenceState):
    """The scale of the training values. A published reranker has none."""

    mean: float | None = None
    deviation: float | None = None

    @property
    def scale(self) -> tuple[float, float]:
        return self.mean or 0.0, self.deviation or 1.0


@register_task("regression")
class Regression(SequenceLevelTask):
    """Predicts a value. The head learns it standardised, so prices train as well as ratings."""

    State = RegressionState
    state: RegressionState
    schema = LabelledSchema(numeric=True)
    criteria = ("mse", "auxiliary-lm")
    metrics = ("pearson", "spearman")
    compares = "value"
    answer = "value"
    is_similarity = True

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        if not np.ptp(values := numeric_labels(train)):
            log.warning("every training example has the value %g; check --label-column", values[0])
        mean, deviation = float(values.mean()), float(values.std()) or 1.0
        self.labels, self.state = [], replace(self.state, mean=mean, deviation=deviation)

    def heads(self) -> dict[str, int]:
        return {"classifier": 1} | bilstm_if(self.options.bilstm)

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return super().readout(model, states, batch).squeeze(1)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        mean, deviation = self.state.scale
        return self.inputs(columns, ((numeric_labels(columns) - mean) / deviation).tolist())

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        mean, deviation = self.state.scale
        found = self.head_outputs(columns, engine, lambda outputs: outputs.squeeze(1))
        if names := self.labels:
            return [{"values": dict(zip(names, row.tolist(), strict=True))} for row in found]
        return [{"value": float(value) * deviation + mean} for value in found]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[value] for value in numeric_labels(columns).tolist()]
