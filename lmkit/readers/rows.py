"""Reads the rows of TSV, CSV, JSON, JSON Lines and Parquet files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.readers.lines import MAX_LINE, MAX_TEXT, name_of, suffix_of
from lmkit.readers.parquet import is_parquet, parquet_rows

Rows = Iterator[tuple[int, Any]]
"""Each row's line number, and its cells as a list or a JSON object."""

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet")
_SNIFFED_LINES = 200
_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')
_SEPARATOR_NOTE = re.compile(r"sep=([,;|\t])")


def is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def opens_json(line: str) -> bool:
    """A list of objects, or an object that is spread over lines."""
    return line.strip() in ("{", "[") or bool(re.match(r'\s*\[\s*\{\s*("|$)', line))


def read_rows(path: Path, lines: Iterator[str]) -> Rows:
    if is_parquet(path):
        return enumerate(map(_flattened, parquet_rows(path)), 1)
    head = list(islice(lines, _SNIFFED_LINES))
    first = next((line.strip() for line in head if line.strip()), "")
    lines, suffix = chain(head, lines), suffix_of(path)
    is_array = opens_json(first)
    if is_json_object(first) or (suffix in (".jsonl", ".ndjson") and not is_array):
        return _json_lines(path, lines)
    if suffix == ".json" or is_array:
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
        problem = "the JSON is nested too deeply, or has a number of thousands of digits"
        raise LmkitError(f"{name_of(path)}, line {line}: {problem}") from None


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """The hub nests the two sides of a translation, and ELI5's answers, the best first."""
    if isinstance(sides := row.get("translation"), dict):
        return sides | {name: value for name, value in row.items() if name != "translation"}
    if "selftext" in row and isinstance(answers := row.get("answers"), dict):
        return {"question": row.get("title"), "answer": (answers.get("text") or [""])[0]} | row
    return row


def _json_lines(path: Path, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not isinstance(row := parse_json(line, path, number), dict):
                raise LmkitError(f"{name_of(path)}, line {number}: expected a JSON object")
            yield number, _flattened(row)


def _json_array(path: Path, lines: Iterator[str]) -> Rows:
    whole = io.StringIO()
    for line in lines:
        if whole.write(line + "\n") and whole.tell() > MAX_LINE:
            raise LmkitError(f"{name_of(path)} is over {MAX_LINE:,} characters; use JSON Lines")
    text = whole.getvalue().removesuffix("\n")
    rows = parse_json(text, path)
    rows = [rows] if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise LmkitError(f"{name_of(path)} should hold a list of JSON objects")
    # Walk the text again, object by object, to learn the line that each one starts on.
    decoder, end, number = json.JSONDecoder(strict=False), 0, 1
    for row in rows:
        start = text.index("{", end)
        number += text.count("\n", end, start)
        yield number, _flattened(row)
        end = decoder.raw_decode(text, start)[1]
        number += text.count("\n", start, end)


def _delimited(path: Path, lines: Iterator[str], head: list[str]) -> Rows:
    head = [line for line in head if line.strip()] or [""]
    if note := _SEPARATOR_NOTE.fullmatch(head[0]):
        lines = (line * (line != note[0]) for line in lines)
    delimiter = note[1] if note else _delimiter(path, head)
    # GLUE's files have no quoting: there a quotation mark is text.
    is_csv = delimiter != "\t" or suffix_of(path) == ".csv"
    quoted = is_csv or _is_quoted_tsv(list(dropwhile(lambda x: "\t" not in x, head)))
    rows = _quoted(path, lines, delimiter) if quoted else _unquoted(path, lines)
    # A CSV writer saves the empty text of a lone column as "".
    return ((n, row) for n, row in rows if any(map(str.strip, row)) or (quoted and row == [""]))


def _delimiter(path: Path, head: list[str]) -> str:
    """The one that gives the most rows an equal number of cells, as a title may mislead."""
    if "\t" in head[0] and suffix_of(path) != ".csv":
        return "\t"
    usual = "\t" if suffix_of(path) == ".tsv" else ","
    if usual == "\t" and (any("\t" in line for line in head) or ", " in head[0]):
        return usual
    rows = "".join("\n".join(head).split('"')[::2]).split("\n")

    def agreement(delimiter: str) -> tuple[int, int]:
        counts = Counter(filter(None, (row.count(delimiter) for row in rows)))
        return max(counts.values(), default=0), re.sub(r"\d,\d", "", rows[0]).count(delimiter)

    agreeing, in_first = agreement(best := max(",;\t|", key=agreement))
    return best if in_first or (usual == "," and agreeing > max(len(rows) - 3, 1)) else usual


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
    if len(rows) < len(head) and len({line.count("\t") for line in head}) == 1:
        return False
    cells = [cell for row in rows for cell in row]
    escaped = ['"' + cell.replace('"', '""') + '"' for cell in cells if set(cell) & set('"\n\t')]
    all_quoted = head[0].startswith('"') and '"\t"' in head[0]
    consistent = len({len(row) for row in rows}) == 1 and all(cell in text for cell in escaped)
    return consistent and (all_quoted or bool(escaped))


def _unquoted(path: Path, lines: Iterator[str]) -> Rows:
    warned = False
    for number, line in enumerate(lines, 1):
        cells = line.split("\t")
        if not warned and '""' in line and (warned := any(map(_ESCAPED.fullmatch, cells))):
            log.warning(
                "%s, line %d: keeping quotation marks as text, though these look escaped; "
                "if they are, name the file .csv",
                name_of(path),
                number,
            )
        yield number, cells


def _quoted(path: Path, lines: Iterator[str], delimiter: str) -> Rows:
    csv.field_size_limit(MAX_TEXT)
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
        problem = "a cell is too long, or " * ("limit" in str(error))
        raise LmkitError(
            f"{where}: {problem}the quotation marks do not pair up ({error})"
        ) from None
