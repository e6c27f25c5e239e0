"""Reads chosen columns from TSV, CSV, JSON and JSON Lines files."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.text.inputs import ReadOptions
from lmkit.text.lines import MAX_LINE, name_of, read_lines, suffix_of

log = logging.getLogger(__name__)

_Rows = Iterator[tuple[int, Any]]
"""Each row's line number, and its cells as a list or a JSON object."""

_SNIFFED_LINES = 200


@dataclass(frozen=True)
class Columns:
    """Columns that play one role: those that the user chose, else the first usual set present."""

    flag: str
    chosen: tuple[str, ...]
    usual: tuple[tuple[str, ...], ...]

    @classmethod
    def one(cls, flag: str, chosen: str | None, *usual: str) -> "Columns":
        return cls(flag, (chosen,) if chosen else (), tuple((name,) for name in usual))

    def locate(self, header: list[str], path: Path) -> list[int]:
        names = [_plain(name) for name in header]
        if self.chosen:
            return [self._locate_one(name, header, path) for name in self.chosen]
        for candidate in self.usual:
            if all(_plain(name) in names for name in candidate):
                return [self._locate_one(name, header, path) for name in candidate]
        raise LmkitError(
            f"{name_of(path)}: cannot tell which column to use; name it, or give its position, "
            f"with {self.flag}. The columns are: {_listed(header)}"
        )

    def _locate_one(self, name: str, header: list[str], path: Path) -> int:
        if name.isdecimal():
            matches = [int(name) - 1] if 1 <= int(name) <= len(header) else []
        else:
            matches = [i for i, each in enumerate(header) if each == name] or [
                i for i, each in enumerate(header) if _plain(each) == _plain(name)
            ]
        if len(matches) != 1:
            problem = "more than one column" if matches else "no column"
            raise LmkitError(
                f"{name_of(path)} has {problem} {name!r} for {self.flag}. "
                f"The columns are: {_listed(header)}"
            )
        return matches[0]


def _plain(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _listed(header: list[str]) -> str:
    return ", ".join(repr(name[:30]) for name in header[:20])


def read_table(
    path: Path, roles: list[Columns], options: ReadOptions, lines: Iterable[str] | None = None
) -> Iterator[list[str]]:
    """The wanted cells of each row, in the order of `roles`. `lines` may be open already."""
    rows = _rows(path, iter(read_lines(path, options.encoding) if lines is None else lines))
    if (first := next(rows, None)) is None:
        return
    keyed = isinstance(first[1], dict)
    by_position = any(name.isdecimal() for role in roles for name in role.chosen)
    has_header = not keyed and (not by_position if options.header is None else options.header)
    header = list(first[1]) if keyed or has_header else [str(i + 1) for i in range(len(first[1]))]
    located = [role.locate(header, path) for role in roles]
    picked = list(chain.from_iterable(located))
    if len(set(picked)) < len(picked):
        flags = " and ".join(role.flag for role in roles)
        raise LmkitError(f"{name_of(path)}: one column is used twice; check {flags}")
    choice = [
        f"{role.flag} {header[i]!r}"
        for role, indices in zip(roles, located, strict=True)
        for i in indices
    ]
    log.info("%s: reading %s", name_of(path), " ".join(choice))
    for number, row in rows if has_header else chain([first], rows):
        where = f"{name_of(path)}, line {number}"
        if keyed:
            yield [_cell(row, header[i], where) for i in picked]
        elif len(row) == len(header):
            yield [row[i] for i in picked]
        else:
            raise LmkitError(f"{where}: {len(row)} columns, where the first row has {len(header)}")


def _cell(row: Any, key: str, where: str) -> str:
    if not isinstance(row, dict) or key not in row:
        raise LmkitError(f"{where}: expected an object with the key {key!r}")
    value = row[key]
    if isinstance(value, list | dict):
        raise LmkitError(f"{where}: {key!r} should be text or a number")
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LmkitError(f"{where}: {key!r} holds half of a surrogate pair") from None
    return text


def is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _rows(path: Path, lines: Iterator[str]) -> _Rows:
    head = list(islice(lines, _SNIFFED_LINES))
    first = next((line.strip() for line in head if line.strip()), "")
    lines, suffix = chain(head, lines), suffix_of(path)
    if suffix in (".jsonl", ".ndjson") or is_json_object(first):
        return _json_lines(path, lines)
    if suffix == ".json":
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


def _json_lines(path: Path, lines: Iterator[str]) -> _Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not isinstance(row := parse_json(line, path, number), dict):
                raise LmkitError(f"{name_of(path)}, line {number}: expected a JSON object")
            yield number, row


def _json_array(path: Path, lines: Iterator[str]) -> _Rows:
    text = "\n".join(lines)
    rows = parse_json(text, path)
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


def _delimited(path: Path, lines: Iterator[str], head: list[str]) -> _Rows:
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
    rows = []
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


def _unquoted(lines: Iterator[str]) -> _Rows:
    return ((number, line.split("\t")) for number, line in enumerate(lines, 1))


def _quoted(path: Path, lines: Iterator[str], delimiter: str) -> _Rows:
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
