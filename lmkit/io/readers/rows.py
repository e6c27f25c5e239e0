"""Reads the rows of a table, in whichever format it is."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.dialects import (
    SNIFFED_LINES,
    HeaderNames,
    filled_cells,
    find_header,
    find_header_line,
    is_quoted_tsv,
    likeliest_delimiter,
)
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import (
    MAX_LINE,
    MAX_TEXT,
    first_nonblank,
    is_json_object,
    line_of,
    name_of,
)
from lmkit.io.readers.parquet import is_parquet, parquet_rows
from lmkit.io.readers.spreadsheets import is_spreadsheet, spreadsheet_rows
from lmkit.progress import log

Rows = Iterator[tuple[int, Any]]
"""Each row's line number, and its cells as a list or a JSON object. A list may be empty."""

_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')
_SEPARATOR_NOTE = re.compile(r"sep=([,;|\t])")


def opens_json(line: str) -> bool:
    """Whether the line starts a list of objects, or an object that is spread over lines."""
    return line.strip() in ("{", "[") or bool(re.match(r'\s*\[\s*\{\s*("|$)', line))


def read_rows(
    path: Path, inputs: Inputs, lines: Iterator[str], names: HeaderNames
) -> tuple[Rows, str | None]:
    """A table's rows, and its delimiter if it has one."""
    if inputs.rows is not None or is_parquet(path):
        objects = parquet_rows(path) if inputs.rows is None else inputs.rows
        return enumerate(map(_flattened, objects), 1), None
    if is_spreadsheet(path):
        rows = spreadsheet_rows(path)
        places = [place for place, row in enumerate(rows[:SNIFFED_LINES]) if filled_cells(row)]
        found = find_header([rows[place] for place in places], names)
        start = places[found[0]] if found else 0
        _report_titles(path, [" ".join(row) for row in rows[:start]])
        return enumerate(rows[start:], start + 1), None
    head = list(islice(lines, SNIFFED_LINES))
    first = first_nonblank(head).strip()
    suffix, form = inputs.suffix(path), inputs.options.input_format
    if form == "lines":
        raise LmkitError(f"{name_of(path)} has to be a table here, and not --input-format lines")
    if form not in ("csv", "tsv"):
        is_array = opens_json(first)
        if is_json_object(first) or (suffix in (".jsonl", ".ndjson") and not is_array):
            return _json_lines(path, chain(head, lines)), None
        if suffix == ".json" or is_array:
            return _json_array(path, chain(head, lines)), None
    return _delimited(path, inputs, head, lines, names)


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    """Parse `text`, which starts at that `line` of the file. Errors name their line."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = line_of(path, line + error.lineno - 1)
        raise LmkitError(f"{where}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        problem = "the JSON is nested too deeply, or has a number of thousands of digits"
        raise LmkitError(f"{line_of(path, line)}: {problem}") from None


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """Lift out what the hub nests: a translation's two sides, and ELI5's first and best answer."""
    if isinstance(sides := row.get("translation"), dict):
        return sides | {name: value for name, value in row.items() if name != "translation"}
    if "selftext" in row and isinstance(answers := row.get("answers"), dict):
        return {"question": row.get("title"), "answer": (answers.get("text") or [""])[0]} | row
    return row


def _rows_in(content: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a data frame that pandas' `to_json` wrote. Any other object is one row."""
    rows, names = content.get("data"), content.get("columns")
    if isinstance(rows, list) and isinstance(names, list) and all(type(x) is list for x in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if isinstance(rows, list) and "schema" in content and all(type(x) is dict for x in rows):
        return rows
    parts = list(content.values())
    if parts and all(isinstance(part, dict) and part for part in parts):
        if all(map(str.isdecimal, content)):
            return parts
        if all(key.isdecimal() for part in parts for key in part):
            return [{name: content[name].get(key) for name in content} for key in parts[0]]
    return [content]


def _json_lines(path: Path, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            yield number, []
        elif isinstance(row := parse_json(line, path, number), dict):
            for each in _rows_in(row) if number == 1 else [row]:
                yield number, _flattened(each)
        else:
            raise LmkitError(f"{line_of(path, number)}: expected a JSON object")


def _json_array(path: Path, lines: Iterator[str]) -> Rows:
    whole = io.StringIO()
    for line in lines:
        whole.write(line + "\n")
        if whole.tell() > MAX_LINE:
            raise LmkitError(f"{name_of(path)} is over {MAX_LINE:,} characters; use JSON Lines")
    text = whole.getvalue().removesuffix("\n")
    rows = parse_json(text, path)
    if isinstance(rows, dict):
        yield from ((1, _flattened(row)) for row in _rows_in(rows))
        return
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise LmkitError(
            f"{name_of(path)} should hold a list of JSON objects, one for each row, such as "
            '{"text": "...", "label": "..."}'
        )
    # Walk the text again, object by object, to learn the line that each one starts on.
    decoder, end, number = json.JSONDecoder(strict=False), 0, 1
    for row in rows:
        start = text.index("{", end)
        number += text.count("\n", end, start)
        yield number, _flattened(row)
        end = decoder.raw_decode(text, start)[1]
        number += text.count("\n", start, end)


def _delimited(
    path: Path, inputs: Inputs, head: list[str], lines: Iterator[str], names: HeaderNames
) -> tuple[Rows, str]:
    suffix = inputs.suffix(path)
    usual = "\t,;|" if suffix == ".tsv" else ",;\t|"
    delimiters = "\t" if inputs.options.input_format == "tsv" else usual
    if note := _SEPARATOR_NOTE.fullmatch(first_nonblank(head)):
        head[head.index(note[0])], delimiters = "", note[1]
    start, delimiter = find_header_line(head, delimiters, names) or (0, "")
    _report_titles(path, [line.strip(delimiters) for line in head[:start]])
    head[:start] = [""] * start
    filled = [line for line in head if line.strip()] or [""]
    delimiter = delimiter or (likeliest_delimiter(suffix, filled) if delimiters[1:] else delimiters)
    # GLUE's files have no quoting: there a quotation mark is text.
    is_csv = delimiter != "\t" or suffix == ".csv"
    if is_csv or is_quoted_tsv(list(dropwhile(lambda x: "\t" not in x, filled)) or filled):
        return _quoted(path, chain(head, lines), delimiter), delimiter
    return _unquoted(path, chain(head, lines)), delimiter


def _report_titles(path: Path, lines: list[str]) -> None:
    for number, title in enumerate(map(str.strip, lines), 1):
        if title:
            report_title(path, number, title)


def report_title(path: Path, number: int, title: str) -> None:
    log.warning("%s: skipping the title %r", line_of(path, number), title[:200])


def _unquoted(path: Path, lines: Iterator[str]) -> Rows:
    warned = False
    for number, line in enumerate(lines, 1):
        cells = line.split("\t")
        if not warned and '""' in line and (warned := any(map(_ESCAPED.fullmatch, cells))):
            log.warning(
                "%s: keeping quotation marks as text, though these look escaped; "
                "if they are, name the file .csv",
                line_of(path, number),
            )
        yield number, cells if line.strip() else []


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
        problem = "a cell is too long, or " * ("limit" in str(error))
        problem += "the quotation marks do not pair up"
        raise LmkitError(f"{line_of(path, start)}: {problem}") from None
