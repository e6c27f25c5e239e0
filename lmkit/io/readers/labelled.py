"""Reads texts, or pairs of texts, with their labels or values."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.io.readers.candidates import as_matches, has_several
from lmkit.io.readers.column_names import IDS, LABELS, MATCHES, TEXTS, Names
from lmkit.io.readers.datasets import NO_CONSENSUS, dataset_of
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labels import one_label
from lmkit.io.readers.lines import line_of
from lmkit.io.readers.records import Labelled
from lmkit.io.readers.tables import ColumnRole, Table, table_or_lines
from lmkit.progress import log

_EMPTY = "of them with an empty text"


def _with_decimal_point(text: str) -> str:
    """A number as `float` reads it. 1,234 could be either of two numbers, and stays as it is."""
    text = text.replace("−", "-")
    if re.fullmatch(r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})", text):
        return text.replace(",", "")
    if re.fullmatch(r"[-+]?\d{1,3}([.\s]\d{3})+,\d+", text):
        return re.sub(r"[.\s]", "", text).replace(",", ".")
    return text if re.fullmatch(r"[-+]?[1-9]\d*,\d{3}", text) else text.replace(",", ".")


def as_number(text: str, where: str = "") -> float:
    if is_number(text):
        return float(_with_decimal_point(text))
    raise LmkitError(f"{where or 'the data'}: {text!r} is not a plain number")


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(_with_decimal_point(text)))
    except ValueError:
        return False


def label_role(inputs: Inputs, optional: bool) -> ColumnRole:
    chosen = inputs.options.label_column
    return ColumnRole("--label-column", chosen, LABELS, optional, is_label=True, asks="labels")


def text_role(inputs: Inputs, triplets: bool = False, first: tuple[Names, ...] = ()) -> ColumnRole:
    most, usual = 3 if triplets else 2, [inputs.trained_columns, *first, *TEXTS]
    if len(inputs.options.text_column) > most:
        raise LmkitError(f"--text-column can be given at most {most} times")
    if triplets and inputs.answers != "ignored":
        matches = [x for x in (*usual, *MATCHES) if len(x) > 1]
        usual = sorted(matches, key=len, reverse=True) + usual
    fitting = tuple(x for x in usual if 0 < len(x) <= most)
    return ColumnRole("--text-column", inputs.options.text_column, fitting, asks="texts")


def read_labelled(
    inputs: Inputs, triplets: bool = False, usual: tuple[Names, ...] = ()
) -> Iterator[Labelled]:
    """Yield each example. With `triplets`, the texts of a row may belong together with no label.

    `usual` are names of text columns to look for before the common ones.
    """
    dataset, width = dataset_of(inputs.options.dataset), None
    texts = text_role(inputs, triplets, usual)
    for path in inputs.files:
        for record in _records(path, inputs, texts, triplets):
            if len(record.texts) != (width := width or len(record.texts)):
                raise LmkitError(
                    f"{record.where}: {len(record.texts)} texts, where earlier rows have {width}"
                )
            if record.label and (label := dataset.own_label(record.label)) != record.label:
                inputs.counts.update(["labels respelled"] if label else [])
                record = replace(record, label=label)
            if record.label == "" and inputs.answers == "optional":
                # The hub's test sets have -1 for every label.
                record = replace(record, label=None)
            if record.label == "" or (record.label == NO_CONSENSUS and "neutral" in dataset.labels):
                inputs.counts["dropped for having no label"] += 1
            elif dataset.labels and record.label not in (None, *dataset.labels):
                raise LmkitError(
                    f"{record.where}: "
                    f"the label {record.label!r} is not one of {', '.join(dataset.labels)}"
                )
            else:
                inputs.counts["examples"] += 1
                if inputs.answers == "needed" and not all(record.texts):
                    if not inputs.counts[_EMPTY]:
                        log.warning("%s: an example has an empty text; it is kept", record.where)
                    inputs.counts[_EMPTY] += 1
                yield record


def _records(
    path: Path, inputs: Inputs, texts: ColumnRole, may_lack_labels: bool
) -> Iterator[Labelled]:
    needs_labels = inputs.answers == "needed"
    if (
        inputs.answers != "ignored"
        and inputs.has_class_folders
        and (place := inputs.place_in_folder(path))
    ):
        if len(place.parts) < 2:
            log.warning("%s is in no class's subfolder, and is left out", path)
        label: str | None = place.parts[0] if place.parts[1:] else ""
        yield Labelled(
            (inputs.read_document(path, place).strip(),), label, place.as_posix(), str(path)
        )
        return
    table = Table(path, inputs) if needs_labels else table_or_lines(path, inputs, texts)
    if not isinstance(table, Table):
        for number, line in enumerate(table):
            yield Labelled(
                (line.strip(),), None, inputs.document or str(number), line_of(path, number + 1)
            )
        return
    if may_lack_labels and inputs.answers != "ignored" and has_several(table, inputs):
        yield from as_matches(table, inputs)
        return
    roles = [texts, ColumnRole("", None, IDS, optional=True)]
    if table.header and len(table.locate(texts)) < 3 and inputs.answers != "ignored":
        is_unnamed = may_lack_labels and not inputs.options.label_column
        roles.append(label_role(inputs, optional=is_unnamed or inputs.answers == "optional"))
    for number, (where, (cells, ids, *labels)) in enumerate(table.read(*roles)):
        separator = inputs.options.label_separator
        label = one_label(labels[0][0], where, separator) if labels and labels[0] else None
        yield Labelled(tuple(map(str.strip, cells)), label, ids[0] if ids else str(number), where)
