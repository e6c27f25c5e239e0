"""Reads the labels in a cell, as labelling tools and data frames write them."""

import re
from collections import Counter
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.values import parse_literal, short_repr, text_at
from lmkit.progress import log

NO_SEPARATOR = "none"
_NO_LABELS = ("", "NaN", "<NA>", "set()")
"""As pandas can write a missing value or an empty set. `nan` is a language's code."""
_JOINING_MARKS = "#|;,"
_LABELS_SHOWN = 12


def normal_label(label: str) -> str:
    """Strip a label, and turn the 1.0 of spreadsheets and data frames back into 1."""
    return re.sub(r"^(-?\d+)(?:\.0+|,(?!000$)0+)$", r"\1", label.strip())


def labels_in(cell: Any, where: str, separator: str | None) -> list[str]:
    """The distinct labels in a cell. An empty cell has none."""
    is_literal = separator == NO_SEPARATOR and isinstance(cell, str)
    value = cell if is_literal else parse_literal(cell)
    if isinstance(value, dict):
        value = _chosen(value, where)
    if not isinstance(value, list):
        text = text_at({"label": value}, "label", where)
        if separator in (None, NO_SEPARATOR):
            value = [text]
        else:  # Spark and Polars write a list with no quotation marks.
            value = re.sub(r"^\s*\[([^][]*)\]\s*$", r"\1", text).split(separator)
    elif any(isinstance(each, list | tuple | dict) for each in value):
        raise _not_labels(value, where)
    elif len(set(map(str, value))) < len(value) and all(each in (0, 1) for each in value):
        raise LmkitError(
            f"{where}: {short_repr(value)} marks labels by their places; list their names"
        )
    names = (normal_label(text_at({"label": each}, "label", where)) for each in value)
    return list(dict.fromkeys(name for name in names if name not in _NO_LABELS))


def _chosen(value: dict[Any, Any], where: str) -> Any:
    if isinstance(value.get("choices"), list):  # Label Studio's
        return value["choices"]
    if all(score in (0, 1) for score in value.values()):  # spaCy's
        return [name for name, score in value.items() if score]
    raise _not_labels(value, where)


def _not_labels(value: Any, where: str) -> LmkitError:
    return LmkitError(
        f"{where}: {short_repr(value)} is no label or list of labels, but spans, scores or the "
        "like; save plain labels in a column, and name it with --label-column"
    )


def one_label(cell: Any, where: str, separator: str | None) -> str:
    if len(labels := labels_in(cell, where, separator)) > 1:
        raise LmkitError(
            f"{where}: the row has several labels, {short_repr(labels)}; use --task multi-label, "
            f"or --label-separator {NO_SEPARATOR} if the cell is one label"
        )
    return "".join(labels)


def check_labels(
    seen: Counter[str], inputs: Inputs, several: bool, were_split: bool = False
) -> None:
    """Say which labels were read, and ask about one that looks like several joined.

    If rows may have `several` and none `were_split`, the separator is likely to be another.
    """
    if not (inputs.options.label_separator or inputs.options.dataset):
        for label in seen:
            if mark := _joining_mark(label, seen, several and not were_split):
                task = "" if several else "--task multi-label "
                raise LmkitError(
                    f"{inputs}: the label {label!r} looks like several; pass {task}"
                    f"--label-separator {mark!r}, or --label-separator {NO_SEPARATOR} if it is one"
                )
    merged, spellings = Counter[str](), dict[str, str]()
    for label, count in seen.most_common():
        merged[spellings.setdefault(folded(label), label)] += count
    report_labels(merged, inputs, "labels")


def _joining_mark(label: str, seen: Counter[str], is_expected: bool) -> str | None:
    for mark in _JOINING_MARKS + "/+ " * is_expected:
        parts = [part.strip() for part in label.split(mark)]
        is_suspect = is_expected and mark in _JOINING_MARKS
        if len(parts) > 1 and all(parts) and (is_suspect or all(x in seen for x in parts)):
            return mark
    return None


def report_labels(seen: Counter[str], inputs: Inputs, what: str) -> None:
    if seen:
        shown = ", ".join(f"{x[:40]} ({n:,})" for x, n in seen.most_common(_LABELS_SHOWN))
        more = ", ..." if len(seen) > _LABELS_SHOWN else ""
        log.info("%s: %d %s: %s%s", inputs, len(seen), what, shown, more)
