"""Formats predictions as lines of JSON or of CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.progress import log

Record = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_LATE_CONTROL = re.compile("[\x80-\x9f]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def as_json(value: Any) -> str:
    """One line of JSON. Dates and the like, as Parquet files have, become strings."""
    text = json.dumps(
        value,
        ensure_ascii=False,
        default=lambda x: x.tolist() if isinstance(x, np.ndarray) else str(x),
    )
    # JSON escapes the other control characters, which a terminal would obey.
    return text if text.isascii() else _LATE_CONTROL.sub(lambda x: f"\\u{ord(x[0]):04x}", text)


def flat(result: Record) -> Record:
    """A result as a table's row, with the chosen label's score and a column for each value."""
    row: Record = {}
    for name, value in result.items():
        if name == "scores" and (chosen := result.get("label", result.get("choice"))) is not None:
            row["score"] = value[chosen]
        elif name == "scores" and "label" in result:  # It was too unsure to give one.
            row["score"] = max(value.values())
        elif name == "scores" and "labels" in result:
            row[name] = {label: value[label] for label in result["labels"] if label in value}
        else:
            row |= value if name == "values" else {name: value}
    return row


def csv_lines(windows: Iterable[list[Record]], is_file: bool) -> Iterator[list[str]]:
    """Yield each window's lines of CSV. The first window decides the columns."""
    header: list[str] = []
    has_warned = False
    for rows in windows:
        table = [] if header else [header := list(dict.fromkeys(x for row in rows for x in row))]
        has_header = bool(table)
        if late := {name for row in rows for name in row}.difference(header):
            problem = f"only later inputs have the column {min(late)!r}"
            raise LmkitError(f"{problem}; name the columns to keep, or use --format jsonl")
        table += [[_cell(row.get(name)) for name in header] for row in rows]
        guarded = [[f"'{x}" if _is_formula(x) else x for x in row] for row in table]
        if guarded != table and not has_warned:
            has_warned = True
            log.warning("a text that a spreadsheet would run as a formula gets a ' before it")
        lines = list(map(_line, guarded))
        if has_header and is_file and not all(map(str.isascii, lines)):
            # Without this mark, Excel does not read UTF-8.
            lines[0] = f"\ufeff{lines[0]}"
        yield lines


def _cell(value: Any) -> str:
    if isinstance(value, list | dict | np.ndarray):
        return as_json(value)
    return "" if value is None else str(value)


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell) and not _NUMBER.fullmatch(cell))


def _line(cells: list[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().removesuffix("\r\n")
