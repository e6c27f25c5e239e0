"""One label for a text, or for a pair of texts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns, Ragged
from lmkit.decoding.engine import Engine
from lmkit.errors import LmkitError
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import Schema, Task, report_cut, token_column
from lmkit.text import tables
from lmkit.text.inputs import Inputs
from lmkit.text.tokenizer import Tokenizer

_TEXTS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("text",), ("sentence",))
_LABELS = ("label", "gold_label", "class", "category", "sentiment", "target")


class LabelledSchema(Schema):
    read_options = ("text_column", "label_column", "header")
    token_columns = ("text", "second")

    def read(self, inputs: Inputs) -> Iterator[list[str]]:
        roles = [
            tables.Columns("--text-column", inputs.options.text_column, _TEXTS),
            tables.Columns.one("--label-column", inputs.options.label_column, *_LABELS),
        ]
        for path in inputs.files:
            for row in tables.read_table(path, roles, inputs.options):
                inputs.counts["examples"] += 1
                yield [*row[:-1], re.sub(r"^(-?\d+)\.0+$", r"\1", row[-1].strip())]

    def texts(self, record: list[str]) -> tuple[str, ...]:
        return tuple(record[:-1])

    def encode(self, records: list[list[str]], tokenizer: Tokenizer) -> Columns:
        *texts, labels = map(list, zip(*records, strict=True))
        columns = zip(self.token_columns, texts, strict=False)
        return {name: token_column(each, tokenizer) for name, each in columns} | {
            "label": Ragged.of_texts(labels)
        }


@dataclass(frozen=True)
class ClassificationOptions:
    """Classification"""

    max_positions: int | None = option(
        None, "Longer inputs are cut. Default: what fits.", minimum=8
    )


@register_task("classification", "sentence-prediction")
class Classification(Task):
    Options = ClassificationOptions
    schema = LabelledSchema()
    metrics = ("accuracy", "f1", "matthews")
    compares = "label"

    def prepare(self, train: Columns) -> None:
        self.bundle.require_roles(*self.bundle.family.template_roles)
        self.bundle.purpose.labels = sorted(set(train["label"].texts()))

    def heads(self) -> dict[str, int]:
        return {"classifier": len(self.bundle.purpose.labels)}

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return model.heads["classifier"](model.pooler(states[batch.read_rows]))

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        texts = [columns[name] for name in self.schema.token_columns if name in columns]
        family, names = self.bundle.family, self.bundle.purpose.labels
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(len(texts))
        sizes = sum(column.lengths for column in texts) + overhead
        report_cut(int((sizes > limit).sum()), len(sizes), "inputs", limit)
        labels = columns["label"].texts()
        if strange := set(labels) - set(names):
            raise LmkitError(f"the label {min(strange)!r} is not in the training data")

        def build(index: int, _: LazyRandom) -> Example:
            parts = [column[index][: (limit - overhead) // len(texts)] for column in texts]
            return Example([family.frame(self.tokenizer, parts)], names.index(labels[index]))

        return Examples(np.minimum(sizes, limit), build)

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        found = engine.outputs(self.examples(columns), self.readout)
        names = self.bundle.purpose.labels
        return [names[each.argmax()] for each in found], [
            [label] for label in columns["label"].texts()
        ]
