"""Sentence vectors, trained as in Sentence-BERT: one model reads each text of an example alone."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.kernels.devices import to_device
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import report_cut
from lmkit.tasks.labelled import (
    LabelledSchema,
    gold_labels,
    label_names,
    label_numbers,
    texts_of,
    values_of,
)
from lmkit.tasks.lengths import LengthOptions
from lmkit.tasks.roles import Prediction, Supervised


@dataclass(frozen=True)
class EmbeddingOptions(LengthOptions):
    """Embedding"""

    pooling: Literal["mean", "cls", "max"] = option(
        "mean", "cls is the state that a classifier of this family reads."
    )
    normalize: bool = option(False, "Give vectors of length 1.")


def _are_numbers(columns: Columns) -> bool:
    try:
        values_of(columns)
    except LmkitError:
        return False
    return True


@register_task("embedding")
class Embedding(Supervised):
    Options = PredictOptions = EmbeddingOptions
    schema = LabelledSchema(triplets=True)
    criteria = ("cosine", "cross-entropy", "triplet")
    fits_any_model = True

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        if len(texts_of(train)) == 1:
            raise LmkitError(
                "--task embedding trains on pairs or triplets; give --text-column for each text"
            )
        if len(texts_of(train)) == 3:
            return ("triplet",)
        return ("cosine", "cross-entropy") if _are_numbers(train) else ("cross-entropy",)

    def training_defaults(self) -> dict[str, Any]:
        epochs = 4 if self.criterion == "cosine" else 1
        return {"batch_size": 16, "lr": 2e-5, "warmup_ratio": 0.1, "max_epoch": epochs}

    def prepare(self, train: Columns) -> None:
        trained_for = self.bundle.trained_for
        trained_for.labels = (
            label_names(train, trained_for.labels) if self.criterion == "cross-entropy" else []
        )
        if self.criterion == "cosine":
            values = values_of(train)
            trained_for.fitted |= {
                "lowest": float(values.min()),
                "range": float(np.ptp(values)) or 1.0,
            }

    def heads(self) -> dict[str, int]:
        return {"pair": len(labels)} if (labels := self.bundle.trained_for.labels) else {}

    def validation_metrics(self) -> tuple[str, ...]:
        fitting = {"cosine": ("spearman", "pearson"), "cross-entropy": ("accuracy",)}
        return fitting.get(self.criterion, ())

    def _vectors(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """(examples, texts, width)"""
        if self.options.pooling == "cls":
            vectors = states[batch.read_rows]
        else:
            lengths = batch.tokens.lengths
            numbers = to_device(np.repeat(np.arange(len(lengths)), lengths), states.device)
            owners = numbers[:, None].expand_as(states)
            how = "mean" if self.options.pooling == "mean" else "amax"
            empty = states.new_zeros(len(lengths), states.size(1), dtype=torch.float32)
            vectors = empty.scatter_reduce(0, owners, states.float(), how, include_self=False)
        vectors = F.normalize(vectors) if self.options.normalize else vectors
        return vectors.unflatten(0, (batch.size, -1))

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        vectors = self._vectors(model, states, batch)
        if self.criterion != "cross-entropy":
            return vectors
        u, v = vectors.unbind(1)
        return model.heads["pair"](torch.cat([u, v, (u - v).abs()], dim=1))

    def _inputs(self, columns: Columns, labels: list[Any] | None = None) -> Examples:
        texts, family = texts_of(columns), self.bundle.family
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(1)
        lengths = np.array([column.lengths for column in texts]) + overhead
        report_cut(lengths > limit, "texts", limit)

        def build(index: int, _: LazyRandom) -> Example:
            sequences = [
                family.frame(self.tokenizer, [column[index][: limit - overhead]])
                for column in texts
            ]
            return Example(sequences, labels[index] if labels else None)

        return Examples(lengths.clip(max=limit).sum(0), build)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        trained_for = self.bundle.trained_for
        if len(texts_of(columns)) != (3 if self.criterion == "triplet" else 2):
            raise LmkitError(
                "the validation data must have as many texts in a row as the training data"
            )
        if "range" in trained_for.fitted:
            shares = (values_of(columns) - trained_for.fitted["lowest"]) / trained_for.fitted[
                "range"
            ]
            return self._inputs(columns, shares.tolist())
        return self._inputs(
            columns, label_numbers(columns, trained_for.labels) if trained_for.labels else None
        )

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        if len(engine.models) > 1 or len(texts_of(columns)) > 2:
            raise LmkitError(
                "--task embedding takes one --model, and one text or a pair for each input"
            )
        found = engine.outputs(self._inputs(columns), self._vectors)
        return [
            {"embedding": each[0].tolist()} if len(each) == 1 else {"value": _cosine(*each)}
            for each in found
        ]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        if self.criterion == "cosine":
            values = [each["value"] for each in self.predict(columns, engine)]
            return values, [[value] for value in values_of(columns).tolist()]
        names = self.bundle.trained_for.labels
        found = engine.outputs(self._inputs(columns), self.readout)
        return [names[each.argmax()] for each in found], gold_labels(columns, names)


def _cosine(u: np.ndarray, v: np.ndarray) -> float:
    return float(u @ v / max(np.linalg.norm(u) * np.linalg.norm(v), 1e-12))
