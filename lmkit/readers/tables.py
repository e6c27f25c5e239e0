"""Finds the wanted columns of a table, and reads their cells."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.readers.datasets import dataset_of
from lmkit.readers.inputs import ReadOptions
from lmkit.readers.lines import as_texts, name_of, read_lines, suffix_of, within_limit
from lmkit.readers.parquet import is_parquet
from lmkit.readers.rows import TABLE_SUFFIXES, is_json_object, opens_json, read_rows

Names = tuple[str, ...]

_SNIFFED_ROWS = 100
_NUMBER = re.compile(r"[-+\d.,]+")


@dataclass(frozen=True)
class ColumnRole:
    """Columns that serve one purpose: those that the user chose, else the first usual set."""

    flag: str
    chosen: Names | str | None
    usual: tuple[Names, ...]
    optional: bool = False


def any_one_of(names: str) -> tuple[Names, ...]:
    return tuple((name,) for name in names.split())


def bare_name(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


class Table:
    """Opens a file and looks at its first row. The rest is read once, by `read` or `rows`."""

    def __init__(
        self, path: Path, options: ReadOptions, lines: Iterable[str] | None = None
    ) -> None:
        self.name, self._dataset = name_of(path), dataset_of(options.dataset)
        rows = read_rows(path, iter(read_lines(path, options.encoding) if lines is None else lines))
        single = (options.label_column, options.source_column, options.target_column)
        by_position = any(name and name.isdecimal() for name in (*options.text_column, *single))
        head = list(islice(dropwhile(lambda each: each[1] == [""], rows), _SNIFFED_ROWS))
        self.is_keyed = bool(head) and isinstance(head[0][1], dict)
        if not self.is_keyed and (options.header or (options.header is None and not by_position)):
            for number, title in head[: (skipped := _title_rows([row for _, row in head[:6]]))]:
                log.warning("%s, line %d: skipping the title %r", self.name, number, "".join(title))
            head = head[skipped:]
        # Not every JSON object need have every key.
        names = dict.fromkeys(key for _, row in head for key in row) if self.is_keyed else None
        head, rows = head[:1], chain(head[1:], rows)
        first = head[0][1] if head else []
        self.header: list[str] = list(names or first)
        has_header = options.header
        if has_header is None and not self.is_keyed:
            unnamed = self._dataset.columns
            has_header = not by_position
            if len(first) == len(unnamed) and not _are_single_words(first):
                has_header, self.header = False, list(unnamed)
        if not (has_header or self.is_keyed) and self.header == first:
            self.header = [str(number + 1) for number in range(len(first))]
        self._rows = rows if has_header and not self.is_keyed else chain(head, rows)

    def has(self, *names: str) -> bool:
        return set(map(bare_name, names)) <= set(map(bare_name, self.header))

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Each row's place, and the row as a JSON object or a list as long as the header."""
        width = len(self.header)
        for number, row in self._rows:
            where = f"{self.name}, line {number}"
            if not self.is_keyed:
                within_limit(max(row, key=len), where)
            if self.is_keyed or len(row) == width:
                yield where, row
            elif len(row) > width and not _filled(row[width:]):
                yield where, row[:width]
            elif row == [""]:
                continue
            elif self._dataset.ragged and len(row) > width:
                yield where, [*row[: width - 1], row[-1]]
            else:
                raise LmkitError(f"{where}: {len(row)} columns, where the first row has {width}")

    def read(self, *roles: ColumnRole) -> Iterator[tuple[str, list[list[str]]]]:
        """Each row's place, and its cells for each role."""
        if not self.header:
            return
        located = [self.locate(role) for role in roles]
        pairs = list(zip(roles, located, strict=True))
        flagged = [(role.flag, i) for role, found in pairs for i in found if role.flag]
        if len({i for _, i in flagged}) < len(flagged):
            flags = " and ".join(dict.fromkeys(flag for flag, _ in flagged))
            raise LmkitError(f"{self.name}: one column is used twice; check {flags}")
        if chosen := " ".join(f"{flag} {self.header[i]!r}" for flag, i in flagged):
            log.info("%s: reading %s", self.name, chosen)
        absent = {self.header[i]: None for role, found in pairs if role.optional for i in found}
        for where, row in self.rows():
            if self.is_keyed:
                keyed = absent | row
                row = {i: text_at(keyed, self.header[i], where) for found in located for i in found}
            yield where, [[row[i] for i in found] for found in located]

    def locate(self, role: ColumnRole) -> list[int]:
        chosen = (role.chosen,) if isinstance(role.chosen, str) else role.chosen
        names = chosen or next((names for names in role.usual if self.has(*names)), ())
        if not names and not role.optional:
            raise LmkitError(
                f"{self.name}: cannot tell which column to use; name it, or give its position, "
                f"with {role.flag}. The columns are: {self._listed()}"
            )
        found = [self._matches(name) for name in names]
        if role.optional and not all(found):
            return []
        for name, matches in zip(names, found, strict=True):
            if len(matches) != 1:
                problem = "more than one column" if matches else "no column"
                raise LmkitError(
                    f"{self.name} has {problem} {name!r} for {role.flag}. The columns are: "
                    f"{self._listed()}"
                )
        return [matches[0] for matches in found]

    def _matches(self, name: str) -> list[int]:
        if name.isdecimal():
            return [int(name) - 1] if 1 <= int(name) <= len(self.header) else []
        exact = [i for i, each in enumerate(self.header) if each == name]
        return exact or [
            i for i, each in enumerate(self.header) if bare_name(each) == bare_name(name)
        ]

    def _listed(self) -> str:
        return ", ".join(repr(name[:30]) for name in self.header[:20])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _title_rows(rows: list[Any]) -> int:
    """Lone cells above a row of several short names."""
    number = next((n for n, row in enumerate(rows) if _filled(row) > 1), 0) if len(rows) > 1 else 0
    names = [cell.strip() for cell in rows[number] if cell.strip()] if number else []
    return number if _are_names(names, 3) else 0


def _are_names(cells: list[str], most_words: int) -> bool:
    return not any(
        len(cell.split()) > most_words or cell.endswith(tuple(".!?")) or _NUMBER.fullmatch(cell)
        for cell in cells
    )


def _are_single_words(cells: list[str]) -> bool:
    return all(cell.strip() and " " not in cell.strip() and not cell.isdecimal() for cell in cells)


def text_at(row: Any, key: str | int, where: str) -> str:
    """A JSON value as the text that a table would have for it."""
    try:
        value = row[key]
    except (KeyError, IndexError, TypeError):
        raise LmkitError(f"{where}: {key!r} is missing") from None
    if isinstance(value, list | dict):
        raise LmkitError(f"{where}: {key!r} should be text or a number")
    # Data frames write a missing value as NaN, which alone differs from itself.
    if value is None or value != value:
        return ""
    value = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    text = json.dumps(value) if isinstance(value, int | float) else str(value)
    try:
        within_limit(text, where).encode()
    except UnicodeEncodeError:
        raise LmkitError(f"{where}: {key!r} is not valid Unicode") from None
    return text


def list_at(row: Any, key: str, where: str) -> list[Any]:
    if not isinstance(row, dict) or not isinstance(row.get(key), list):
        raise LmkitError(f"{where}: {key!r} should be a list")
    return row[key]


def texts_at(row: Any, key: str, where: str) -> tuple[str, ...]:
    return tuple(text_at({key: value}, key, where) for value in list_at(row, key, where))


def table_or_lines(path: Path, options: ReadOptions, role: ColumnRole) -> Table | Iterator[str]:
    """A file is plain lines, unless its suffix, its first line or the user says it is a table."""
    if is_parquet(path):
        return Table(path, options)
    lines = read_lines(path, options.encoding)
    # Only up to the first text, as a person may have yet to type the rest.
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    lines, first = chain(head, lines), "".join(head[-1:])
    is_declared = role.chosen or options.header or suffix_of(path) in TABLE_SUFFIXES
    if is_declared or is_json_object(first) or opens_json(first) or _is_header(first, role):
        return Table(path, options, lines)
    if (bare_name(first),) in {tuple(map(bare_name, names)) for names in role.usual}:
        log.warning(
            "%s: taking %r for a text; if it names a column, pass --header", name_of(path), first
        )
    return as_texts(lines, path)


def _is_header(line: str, role: ColumnRole) -> bool:
    for delimiter in "\t,;":
        cells = [cell.strip(' "') for cell in line[:500].split(delimiter)]
        has_usual = any(
            set(map(bare_name, names)) <= set(map(bare_name, cells)) for names in role.usual
        )
        most_words = 1 if f"{delimiter} " in line else 3
        if len(cells) > 1 and has_usual and _are_names(cells, most_words):
            return True
    return False
