"""A cross-encoder: it reads a query together with a document, and gives a logit of relevance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.graded import PAIRS, read_graded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labelled import read_labelled
from lmkit.io.readers.records import Labelled
from lmkit.models.bundle import Bundle
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction
from lmkit.tasks.common.labelled import LabelledSchema, numeric_labels
from lmkit.tasks.common.sequence_level import SequenceLevelTask, SequenceState
from lmkit.tasks.common.windows import WindowOptions, mean_over_windows
from lmkit.tasks.finetuning.regression import RegressionState


class GradedSchema(LabelledSchema):
    read_options = ("text_column", "label_column", "header")

    def read(self, inputs: Inputs) -> Iterator[Labelled]:
        return (
            read_labelled(inputs, usual=PAIRS)
            if inputs.answers == "ignored"
            else read_graded(inputs)
        )

    def shared_texts(self, record: Labelled) -> tuple[str, ...]:
        return record.texts[:1]

    def labels_of(self, record: Labelled) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class RerankingOptions(WindowOptions):
    """Reranking"""

    documents_per_query: int = option(
        8, "Most documents of a query in one example. Each epoch draws them afresh.", minimum=2
    )


@dataclass(frozen=True)
class RerankingState(SequenceState):
    lowest: float = 0.0
    highest: float = 1.0
    """The grades that stand for the probabilities 0 and 1, if it learns each pair alone."""


def is_reranker(bundle: Bundle) -> bool:
    """A published one loads for regression: it has one output, and no scale of values."""
    metadata = bundle.metadata
    gives_logits = RegressionState.of(bundle).mean is None and not metadata.labels
    return metadata.task == "reranking" or (metadata.task == "regression" and gives_logits)


def _rankings(columns: Columns) -> tuple[list[np.ndarray], int]:
    """The rows of each query whose documents differ in their grades, and the number of queries."""
    rows: dict[bytes, dict[int, int]] = {}
    for row in range(len(columns["text"])):
        own = rows.setdefault(columns["text"][row].tobytes(), {})
        own.setdefault(hash(tuple(columns["second"][row].tolist())), row)
    groups, grades = [np.array([*each.values()]) for each in rows.values()], numeric_labels(columns)
    return [each for each in groups if np.ptp(grades[each])], len(groups)


@register_task("reranking")
class Reranking(SequenceLevelTask):
    Options, State = RerankingOptions, RerankingState
    state: RerankingState
    schema = GradedSchema()
    criteria = ("listwise", "binary-cross-entropy")
    compares = "value"
    answer = "value"

    @classmethod
    def is_done_by(cls, bundle: Bundle) -> bool:
        return is_reranker(bundle)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("retrieval",) if self.criterion == "listwise" else ("spearman", "pearson")

    @property
    def _symmetric(self) -> bool:
        return False

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        rankings, queries = _rankings(train)
        if 2 * len(rankings) >= queries:
            return self.criteria
        log.info(
            "most queries have no documents of different grades, so each pair is learned alone"
        )
        return self.criteria[::-1] if rankings else self.criteria[1:]

    def training_defaults(self) -> dict[str, Any]:
        size = 8 if self.criterion == "listwise" else 32
        return {"batch_size": size, "lr": 2e-5, "warmup_ratio": 0.1, "max_epoch": 2}

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        if not np.ptp(grades := numeric_labels(train)):
            raise LmkitError(f"every training pair has the grade {grades[0]:g}; add some negatives")
        lowest, highest = min(float(grades.min()), 0.0), max(float(grades.max()), 1.0)
        self.labels, self.state = [], replace(self.state, lowest=lowest, highest=highest)

    def heads(self) -> dict[str, int]:
        return {"classifier": 1}

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """A logit for each pair."""
        rows = mean_over_windows(self.pool(model, states, batch), batch)
        return self.head(model, rows, len(rows)).squeeze(1)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        grades, state = numeric_labels(columns), self.state
        if self.criterion != "listwise":
            return self.inputs(
                columns, ((grades - state.lowest) / (state.highest - state.lowest)).clip(0, 1)
            )
        rankings, queries = _rankings(columns)
        if not rankings:
            raise LmkitError("no query of the validation data has documents of different grades")
        if left_out := queries - len(rankings):
            log.warning("%d queries are left out, as all their documents have one grade", left_out)
        pairs, most = self.inputs(columns, grades), self.options.documents_per_query

        def build(index: int, rng: LazyRandom) -> Example:
            if len(rows := rankings[index]) > most:
                # One of the best documents and one of the worst are always among them.
                rows = rng().permutation(rows)
                ends = rows[[grades[rows].argmax(), grades[rows].argmin()]]
                rows = np.array([*dict.fromkeys([*ends, *rows])][:most])
            gains = grades[rows] - grades[rows].min()
            sequences = [x for row in rows for x in pairs.build(row, rng).sequences]
            return Example(sequences, gains / gains.sum())

        sizes = np.array([np.sort(pairs.sizes[rows])[-most:].sum() for rows in rankings])
        return replace(pairs, sizes=sizes, build=build)

    def _logits(self, columns: Columns, engine: Engine) -> np.ndarray:
        return np.array(self.head_outputs(columns, engine, lambda outputs: outputs.squeeze(1)))

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        return [{"value": value} for value in self._logits(columns, engine).tolist()]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        logits, grades = self._logits(columns, engine), numeric_labels(columns)
        if self.criterion != "listwise":
            return logits.tolist(), [[grade] for grade in grades.tolist()]
        rankings, _ = _rankings(columns)
        # A tie goes against the model, as files list the positives first.
        ranked = [rows[np.lexsort((grades[rows], -logits[rows]))].tolist() for rows in rankings]
        gains = [{row: grades[row] - grades[rows].min() for row in rows} for rows in rankings]
        return ranked, [[each] for each in gains]
