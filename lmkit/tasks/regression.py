"""One number for a text, or for a pair of texts."""

from typing import Any

import numpy as np
from torch import Tensor

from lmkit.data.examples import Batch, Examples
from lmkit.data.store import Columns
from lmkit.inference.engine import Engine
from lmkit.models.model import Model, bilstm_if
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.labelled import LabelledSchema, values_of
from lmkit.tasks.roles import Prediction
from lmkit.tasks.whole_input import WholeInput


@register_task("regression")
class Regression(WholeInput):
    """The head learns standardised values, so that prices train as well as ratings do."""

    schema = LabelledSchema(numeric=True)
    criteria = ("mse", "auxiliary-lm")
    metrics = ("pearson", "spearman")
    compares = "value"
    answer = "value"
    is_similarity = True

    @property
    def _scale(self) -> tuple[float, float]:
        fitted = self.bundle.trained_for.fitted
        return fitted.get("mean", 0.0), fitted.get("deviation", 1.0)

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        values, trained_for = values_of(train), self.bundle.trained_for
        if not np.ptp(values):
            log.warning("every training example has the value %g; check --label-column", values[0])
        trained_for.labels = []
        trained_for.fitted |= {
            "mean": float(values.mean()),
            "deviation": float(values.std()) or 1.0,
        }

    def heads(self) -> dict[str, int]:
        return {"classifier": 1} | bilstm_if(self.options.bilstm)

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return super().readout(model, states, batch).squeeze(1)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        mean, deviation = self._scale
        return self.inputs(columns, ((values_of(columns) - mean) / deviation).tolist())

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        mean, deviation = self._scale
        found = self.answers(columns, engine, lambda outputs: outputs.squeeze(1))
        if names := self.bundle.trained_for.labels:
            return [{"values": dict(zip(names, row.tolist(), strict=True))} for row in found]
        return [{"value": float(value) * deviation + mean} for value in found]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[value] for value in values_of(columns).tolist()]
