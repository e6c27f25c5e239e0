"""What classification, regression and embedding share: texts with a label, stored alike."""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from lmkit.data.store import Columns, Ragged
from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labelled import as_number, is_number, read_labelled
from lmkit.io.readers.labels import check_labels
from lmkit.io.readers.records import Labelled
from lmkit.progress import log
from lmkit.tasks.schema import Schema, token_column
from lmkit.tokenization.tokenizer import Tokenizer


class LabelledSchema(Schema):
    read_options: ClassVar[tuple[str, ...]] = (
        "dataset",
        "text_column",
        "label_column",
        "label_separator",
        "header",
    )
    token_columns = ("text", "second", "third")

    def __init__(self, numeric: bool = False, triplets: bool = False) -> None:
        self._numeric, self._triplets = numeric, triplets

    def read(self, inputs: Inputs) -> Iterator[Labelled]:
        seen = Counter[str]()
        for record in read_labelled(inputs, self._triplets):
            seen.update(filter(None, [record.label]))
            if self._numeric and record.label is not None:
                as_number(record.label, record.where)
            yield record
        if not (self._numeric or self._triplets):
            check_labels(seen, inputs, several=False)

    def texts(self, record: Labelled) -> tuple[str, ...]:
        return record.texts

    def shared_texts(self, record: Labelled) -> tuple[str, ...]:
        """One hard negative may serve many rows."""
        return tuple(filter(None, record.texts[:2])) or ("",)

    def labels_of(self, record: Labelled) -> tuple[str, ...]:
        label = folded(record.label or "")
        return () if self._numeric or (self._triplets and is_number(label)) else (label,)

    def encode(self, records: list[Labelled], tokenizer: Tokenizer) -> Columns:
        texts = zip(*(record.texts for record in records), strict=True)
        columns = {
            name: token_column(list(each), tokenizer)
            for name, each in zip(self.token_columns, texts, strict=False)
        }
        return columns | {"label": Ragged.of_texts([record.label or "" for record in records])}


def texts_of(columns: Columns) -> list[Ragged]:
    return [columns[name] for name in LabelledSchema.token_columns if name in columns]


def numeric_labels(columns: Columns) -> np.ndarray:
    return np.array([as_number(label) for label in columns["label"].texts()])


def label_names(columns: Columns, known: list[str]) -> list[str]:
    """A model that knows these labels keeps its order, and so its head."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(columns["label"].texts()).most_common():
        if (usual := spellings.setdefault(folded(label), label)) != label:
            log.warning("reading the label %r as %r", label, usual)
    if spellings.keys() <= set(map(folded, known)):
        return known
    if len(found := spellings.values()) < 2:
        raise LmkitError(
            f"every training example has the label {min(found)!r}; check --label-column"
        )
    return sorted(found, key=lambda name: (len(name) * name.isdecimal(), name))


def label_numbers(columns: Columns, names: list[str]) -> list[int]:
    numbers = {folded(name): number for number, name in enumerate(names)}
    labels = columns["label"].texts()
    if strange := [label for label in labels if folded(label) not in numbers]:
        raise LmkitError(
            f"the validation label {strange[0]!r} is not among the training labels: "
            f"{', '.join(names[:20])}"
        )
    return [numbers[folded(label)] for label in labels]


def gold_labels(columns: Columns, names: list[str]) -> list[list[str]]:
    return [[names[number]] for number in label_numbers(columns, names)]
