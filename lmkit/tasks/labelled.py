"""What classification, regression and embedding share: texts with a label, stored alike."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns, Ragged
from lmkit.errors import LmkitError
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.tasks.base import Schema, Task, report_cut, token_column
from lmkit.text.datasets import dataset_of
from lmkit.text.inputs import Inputs
from lmkit.text.labelled import as_number, read_labelled
from lmkit.text.records import Labelled
from lmkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class LabelledSchema(Schema):
    read_options = ("dataset", "text_column", "label_column", "header")
    token_columns = ("text", "second", "third")

    def __init__(self, numeric: bool = False, triplets: bool = False) -> None:
        self._numeric, self._triplets = numeric, triplets

    def read(self, inputs: Inputs) -> Iterator[Labelled]:
        for record in read_labelled(inputs, self._triplets):
            if self._numeric and record.label is not None:
                as_number(record.label, record.where)
            yield record

    def texts(self, record: Labelled) -> tuple[str, ...]:
        return record.texts

    def encode(self, records: list[Labelled], tokenizer: Tokenizer) -> Columns:
        texts = zip(*(record.texts for record in records), strict=True)
        columns = {
            name: token_column(list(each), tokenizer)
            for name, each in zip(self.token_columns, texts, strict=False)
        }
        return columns | {"label": Ragged.of_texts([record.label or "" for record in records])}


def texts_of(columns: Columns) -> list[Ragged]:
    return [columns[name] for name in LabelledSchema.token_columns if name in columns]


def values_of(columns: Columns) -> np.ndarray:
    return np.array([as_number(label) for label in columns["label"].texts()])


def label_names(columns: Columns, known: list[str]) -> list[str]:
    """A model that knows these labels keeps its order, and so its head."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(columns["label"].texts()).most_common():
        if (usual := spellings.setdefault(label.casefold(), label)) != label:
            log.warning("reading the label %r as %r", label, usual)
    if spellings.keys() <= set(map(str.casefold, known)):
        return known
    if len(found := spellings.values()) < 2:
        raise LmkitError(
            f"every training example has the label {min(found)!r}; check --label-column"
        )
    return sorted(found, key=lambda name: (len(name) * name.isdecimal(), name))


def label_numbers(columns: Columns, names: list[str]) -> list[int]:
    numbers = {name.casefold(): number for number, name in enumerate(names)}
    labels = columns["label"].texts()
    if strange := [label for label in labels if label.casefold() not in numbers]:
        raise LmkitError(
            f"the validation label {strange[0]!r} is not among the training labels: "
            f"{', '.join(names[:20])}"
        )
    return [numbers[label.casefold()] for label in labels]


def gold_labels(columns: Columns, names: list[str]) -> list[list[str]]:
    return [[names[number]] for number in label_numbers(columns, names)]


def truncate_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths left by trimming the longer text, a token at a time, until both fit."""
    kept = min(first, max(room - second, (room + 1) // 2))
    return kept, min(second, room - kept)


@dataclass(frozen=True)
class LengthOptions:
    """Long inputs"""

    max_positions: int | None = option(
        None,
        "Most tokens in one input. Default: what the model can read; 384 for span-qa.",
        aliases=("--max-length",),
        minimum=8,
    )


@dataclass(frozen=True)
class WindowOptions(LengthOptions):
    """Long inputs"""

    long_texts: Literal["cut", "windows"] = option(
        "cut", "With windows, a long text is read in overlapping parts whose states are averaged."
    )


@dataclass(frozen=True)
class SentenceOptions(WindowOptions):
    """Classification and regression"""

    symmetric: bool | None = option(
        None, "Read a pair in both orders and add the states. Default: for GPT on similarity tasks."
    )
    bilstm: bool = option(False, "Put a new two-layer BiLSTM under the head.")


class WholeInput(Task):
    """A task whose head reads one state for each input."""

    Options: ClassVar[type] = SentenceOptions
    PredictOptions = WindowOptions
    is_similarity: ClassVar[bool] = False

    @property
    def _symmetric(self) -> bool:
        if self.options.symmetric is not None:
            return self.options.symmetric
        similarity = self.is_similarity or dataset_of(self.bundle.purpose.dataset).symmetric
        return similarity and self.bundle.config.family == "gpt"

    @property
    def reads_both_orders(self) -> bool:
        return self._symmetric and self.bundle.purpose.fitted.get("texts") == 2

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        return with_auxiliary_lm(self)

    def prepare(self, train: Columns) -> None:
        self.bundle.require_roles(*self.bundle.family.template_roles)
        self.bundle.purpose.fitted["texts"] = len(texts_of(train))

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        states = through_bilstm(model, states, batch.tokens.lengths)
        each = model.pooler(states[batch.read_rows])
        if len(each) > batch.size:
            windows = torch.bincount(batch.owners)[:, None] / (2 if self.reads_both_orders else 1)
            each = (
                each.new_zeros(batch.size, each.size(1)).index_add(0, batch.owners, each) / windows
            ).to(each.dtype)
        return model.heads["classifier"](each)

    def inputs(self, columns: Columns, labels: list[Any] | None = None) -> Examples:
        texts, family = texts_of(columns), self.bundle.family
        if len(texts) != (trained := self.bundle.purpose.fitted.get("texts", len(texts))):
            raise LmkitError(
                f"the model reads {trained} text(s) for each input, "
                f"but this data has {len(texts)}; see --text-column"
            )
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(len(texts))
        orders = (1, -1) if self._symmetric and len(texts) == 2 else (1,)
        # An odd token would go to whichever text came first.
        room = (limit - overhead) // len(orders) * len(orders)
        in_windows = self.options.long_texts == "windows"

        def build(index: int, _: LazyRandom | None = None) -> Example:
            views = _views([column[index] for column in texts], room, in_windows)
            sequences = [
                family.frame(self.tokenizer, parts[::order]) for parts in views for order in orders
            ]
            return Example(sequences, labels[index] if labels else None)

        lengths = np.sum([column.lengths for column in texts], axis=0)
        sizes = (np.minimum(lengths, room) + overhead) * len(orders)
        if in_windows:
            for index in np.flatnonzero(lengths > room).tolist():
                sizes[index] = sum(sequence.size for sequence in build(index).sequences)
        else:
            report_cut(
                int((lengths > room).sum()), len(sizes), "inputs", limit, "; see --long-texts"
            )
        return Examples(sizes, build)


def _views(texts: list[np.ndarray], room: int, in_windows: bool) -> list[list[np.ndarray]]:
    """The texts cut to fit. With windows, they move on by half their length until all is seen."""
    kept = truncate_pair(len(texts[0]), sum(map(len, texts[1:])), room)[: len(texts)]
    spare = [len(text) - size for text, size in zip(texts, kept, strict=True)]
    steps = (
        max(-(-2 * rest // max(size, 2)) for rest, size in zip(spare, kept, strict=True))
        * in_windows
    )
    return [
        [
            text[rest * step // max(steps, 1) :][:size]
            for text, rest, size in zip(texts, spare, kept, strict=True)
        ]
        for step in range(steps + 1)
    ]


def with_auxiliary_lm(task: Task) -> tuple[str, ...]:
    """GPT's loss is the default for GPT, and fits no other family."""
    others = tuple(name for name in task.criteria if name != "auxiliary-lm")
    return ("auxiliary-lm", *others) if task.bundle.config.family == "gpt" else others


def through_bilstm(model: Model, states: Tensor, lengths: np.ndarray) -> Tensor:
    heads: Any = model.heads
    return heads["bilstm"].over(states, lengths) if "bilstm" in heads else states


def bilstm_head(wanted: bool) -> dict[str, int]:
    return {"bilstm": 0} if wanted else {}
