"""Reads the rows of TSV, CSV, JSON and JSON Lines files."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.text.lines import MAX_LINE, name_of, suffix_of

Rows = Iterator[tuple[int, Any]]
"""Each row's line number, and its cells as a list or a JSON object."""

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json")
_SNIFFED_LINES = 200


def is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_rows(path: Path, lines: Iterator[str]) -> Rows:
    head = list(islice(lines, _SNIFFED_LINES))
    first = next((line.strip() for line in head if line.strip()), "")
    lines, suffix = chain(head, lines), suffix_of(path)
    if suffix in (".jsonl", ".ndjson") or is_json_object(first):
        return _json_lines(path, lines)
    if suffix == ".json" or first in ("{", "[") or first.startswith('[{"'):
        return _json_array(path, lines)
    return _delimited(path, lines, head)


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    """`text` starts at that line of the file."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{name_of(path)}, line {line + error.lineno - 1}"
        raise LmkitError(f"{where}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise LmkitError(f"{name_of(path)}, line {line}: the JSON is too deep or large") from None


def _json_lines(path: Path, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not isinstance(row := parse_json(line, path, number), dict):
                raise LmkitError(f"{name_of(path)}, line {number}: expected a JSON object")
            yield number, row


def _json_array(path: Path, lines: Iterator[str]) -> Rows:
    text = "\n".join(lines)
    rows = parse_json(text, path)
    rows = [rows] if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise LmkitError(f"{name_of(path)} should hold a list of JSON objects")
    # Walk the text again, object by object, to learn the line that each one starts on.
    decoder, end, number = json.JSONDecoder(strict=False), 0, 1
    for row in rows:
        start = text.index("{", end)
        number += text.count("\n", end, start)
        yield number, row
        end = decoder.raw_decode(text, start)[1]
        number += text.count("\n", start, end)


def _delimited(path: Path, lines: Iterator[str], head: list[str]) -> Rows:
    head = [line for line in head if line.strip()] or [""]
    delimiter = _delimiter(path, head[0])
    # GLUE's files have no quoting: there a quotation mark is text.
    quoted = delimiter != "\t" or _is_quoted_tsv(head)
    rows = _quoted(path, lines, delimiter) if quoted else _unquoted(lines)
    return ((number, row) for number, row in rows if any(cell.strip() for cell in row))


def _delimiter(path: Path, first: str) -> str:
    if suffix_of(path) == ".tsv" or ("\t" in first and suffix_of(path) != ".csv"):
        return "\t"
    outside_quotes = "".join(first.split('"')[::2])
    return max(",;\t", key=outside_quotes.count)


def _is_quoted_tsv(head: list[str]) -> bool:
    """Whether quotation marks are used as a CSV writer uses them, and only so."""
    text = "\n".join(head)
    if '"' not in text:
        return False
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader((line + "\n" for line in head), delimiter="\t", strict=True))
    except csv.Error as error:
        if len(head) < _SNIFFED_LINES // 2 or "end of data" not in str(error):
            return False
    cells = [cell for row in rows for cell in row]
    escaped = ['"' + cell.replace('"', '""') + '"' for cell in cells if set(cell) & set('"\n\t')]
    all_quoted = head[0].startswith('"') and '"\t"' in head[0]
    consistent = len({len(row) for row in rows}) == 1 and all(cell in text for cell in escaped)
    return consistent and (all_quoted or bool(escaped))


def _unquoted(lines: Iterator[str]) -> Rows:
    return ((number, line.split("\t")) for number, line in enumerate(lines, 1))


def _quoted(path: Path, lines: Iterator[str], delimiter: str) -> Rows:
    csv.field_size_limit(MAX_LINE)
    # The csv module would end a record at a lone carriage return. No text holds a zero byte.
    hidden = (line.replace("\r", "\0") + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=delimiter, strict=True, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            yield start, [cell.replace("\0", "\r") for cell in row]
            start = reader.line_num + 1
    except csv.Error as error:
        where = f"{name_of(path)}, line {start}"
        raise LmkitError(f"{where}: the quotation marks do not pair up ({error})") from None
