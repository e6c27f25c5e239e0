"""Finds the wanted columns of a table, and reads their cells."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, Literal

from lmkit.errors import LmkitError
from lmkit.io.readers.column_checks import (
    advice_for_export,
    is_made_from,
    require_one_label_column,
    require_whole_input,
)
from lmkit.io.readers.column_names import KNOWN, PLAIN_NAMES, Names, bare_name
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.dialects import HeaderNames, cells_of, filled_cells
from lmkit.io.readers.inputs import EMPTY_ROWS, Inputs
from lmkit.io.readers.lines import (
    TABLE_SUFFIXES,
    as_texts,
    is_json_object,
    name_of,
    read_lines,
    within_limit,
)
from lmkit.io.readers.rows import Rows, opens_json, read_rows, report_title
from lmkit.io.readers.values import text_at
from lmkit.progress import log

_SNIFFED_ROWS = 100
_THOUSAND_OR_NOT = re.compile(r"^(\s*[-+]?\d+),(\d{3}\s*)$")
_NUMBER = re.compile(r"[-+\d.,]+")
_ID = re.compile(r"[^\s\d]*\d\S*")


@dataclass(frozen=True)
class ColumnRole:
    """Columns that serve one purpose: those that the user chose, else the first usual set."""

    flag: str
    chosen: Names | str | None
    usual: tuple[Names, ...]
    optional: bool = False
    is_label: bool = False
    """Its cells may be numbers, or in JSON lists and objects, which are handed on as they are."""
    may_be_absent: bool = False
    """A JSON object without its key has an empty cell."""
    asks: Literal["texts", "labels"] | None = None
    """What to ask about, if a guess at this role leaves a like column unread."""
    is_joined: bool = False
    """Its columns make one text, so a JSON object needs only the first."""
    may_lack_header: bool = False
    """Its files may be ids and texts with no names above them, as MS MARCO's are."""

    @property
    def chosen_names(self) -> Names:
        return (self.chosen,) if isinstance(self.chosen, str) else self.chosen or ()


class Table:
    """A CSV, TSV, JSON, Parquet or spreadsheet file, read once by `read` or `rows`."""

    def __init__(
        self,
        path: Path,
        inputs: Inputs,
        lines: Iterable[str] | None = None,
        longest: int | None = None,
        main: ColumnRole | None = None,
    ) -> None:
        """`longest` is the limit for a text in JSON or Parquet, where it is not the usual one.

        `main` is the role that the table is opened for, if that bears on its header.
        """
        options, self._inputs, self._longest = inputs.options, inputs, longest
        self.name, self._dataset = name_of(path), dataset_of(options.dataset)
        single = (options.label_column, *options.source_column, options.target_column)
        chosen = [name for name in (*options.text_column, *single) if name]
        by_position = any(map(str.isdecimal, chosen))
        is_headed = options.header or (options.header is None and not by_position)
        sought = HeaderNames()
        if is_headed and not by_position and (options.header or not self._dataset.columns):
            known = frozenset({*KNOWN, *map(bare_name, inputs.trained_columns)})
            sought = HeaderNames(known, frozenset(map(bare_name, chosen)))
        lines = iter(read_lines(path, options.encoding) if lines is None else lines)
        rows, self._delimiter = read_rows(path, inputs, lines, sought)
        self._gaps: deque[int] = deque()
        rows = self._filled_rows(rows)
        head = list(islice(dropwhile(lambda each: each[1] == [""], rows), _SNIFFED_ROWS))
        self.is_keyed = bool(head) and isinstance(head[0][1], dict)
        self._header_line: int | None = None
        if self.is_keyed:
            self.sample = [row for _, row in head]
            # Not every JSON object need have every key.
            self.header: list[str] = list(dict.fromkeys(chain(*self.sample)))
        else:
            for _ in range(_title_rows([row for _, row in head[:6]]) if is_headed else 0):
                number, title = head.pop(0)
                report_title(path, number, "".join(title))
            self.header = self._unstated_names([row for _, row in head], is_headed, main)
            if head and not self.header:
                self._header_line, self.header = head.pop(0)
            self.sample = [dict(zip(self.header, row, strict=False)) for _, row in head]
        self._rows = chain(head, rows)

    def _unstated_names(
        self, rows: list[list[str]], is_headed: bool, main: ColumnRole | None
    ) -> list[str]:
        """Names for the columns if the first row is data, and none if it is a header."""
        first = rows[0] if rows else []
        if self._inputs.options.header is None:
            if len(first) == len(self._dataset.columns) and not _are_single_words(first):
                return list(self._dataset.columns)
            if main and main.may_lack_header and (implied := _implied_names(rows, main)):
                return implied
        return [] if is_headed else [str(number + 1) for number in range(len(first))]

    def _filled_rows(self, rows: Rows) -> Rows:
        for number, row in rows:
            # A CSV writer saves the empty text of a lone column as "".
            if isinstance(row, dict) or filled_cells(row) or row == [""]:
                yield number, row
            else:
                self._gaps.append(number)

    def _note_gaps(self, previous: int | None, number: int) -> None:
        """Count the empty rows between two others, which move the later ones up."""
        while self._gaps and self._gaps[0] < number:
            if (gap := self._gaps.popleft()) > (previous or number):
                if not self._inputs.counts[EMPTY_ROWS] and self._inputs.answers == "ignored":
                    log.warning(
                        "%s, line %d: an empty row is skipped, and gets no result", self.name, gap
                    )
                self._inputs.counts[EMPTY_ROWS] += 1

    def has(self, *names: str) -> bool:
        return _bare_names(names) <= self._bare_header

    @cached_property
    def _bare_header(self) -> set[str]:
        return set(map(bare_name, self.header))

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Yield each row's location, and the row: a JSON object or a list of the header's size."""
        width, previous = len(self.header), self._header_line
        is_file = self._inputs.rows is None
        for number, row in self._rows:
            self._note_gaps(previous, number)
            self._inputs.line = previous = number
            where = f"{self.name}, line {number}" if is_file else f"input {number}"
            if self.is_keyed:
                self._inputs.row = list(row), list(row.values())
            else:
                within_limit(max(row, key=len), where)
                self._inputs.row = self.header, row
            if self.is_keyed and self._is_rejected(row, where):
                self._inputs.counts["dropped as not accepted"] += 1
            elif self._header_line and width > 1 and row == self.header:
                log.warning("%s repeats the header, and is skipped", where)
                self._inputs.counts[EMPTY_ROWS] += 1
            elif self.is_keyed or len(row) == width:
                yield where, row
            elif len(row) > width and not filled_cells(row[width:]):
                yield where, row[:width]
            elif row == [""]:
                self._inputs.counts[EMPTY_ROWS] += 1
            elif self._dataset.ragged and len(row) > width:
                self._inputs.row = self.header, (row := [*row[: width - 1], row[-1]])
                yield where, row
            else:
                raise LmkitError(f"{where}: {len(row)} columns, where the first row has {width}")

    def _is_rejected(self, row: dict[str, Any], where: str) -> bool:
        """Whether the row's annotation was not accepted, which Prodigy notes as `answer`."""
        verdict, inputs = row.get("answer"), self._inputs
        is_annotation = row.keys() & {"_input_hash", "label", "accept", "spans"}
        if inputs.answers == "ignored" or verdict not in ("reject", "ignore") or not is_annotation:
            return False
        if verdict == "reject" and inputs.options.label_column == "answer":
            return False
        if verdict == "reject" and "label" in row:
            raise LmkitError(
                f"{where}: its 'answer' rejects its 'label'. Keep only the accepted rows, or pass "
                "--label-column answer to learn whether one label applies"
            )
        return True

    def locate_all(self, *roles: ColumnRole, others: Names = ()) -> list[list[int]]:
        """Each role's column indices. Refuses a doubtful guess; `others` count as read too."""
        located, inputs = [self.locate(role) for role in roles], self._inputs
        named = {
            i for role, found in zip(roles, located, strict=True) if role.chosen for i in found
        }
        for role, found in zip(roles, located, strict=True):
            if role.optional and role.is_label and not role.chosen:  # `target` may be a text.
                found[:] = [i for i in found if i not in named]
        used = {*others, *(self.header[i] for found in located for i in found)}
        cells = {x: [row.get(x) for row in self.sample] for x in self.header}
        unused = {x: each for x, each in cells.items() if x not in used}
        if any(role.is_joined for role in roles):
            parts = {x: each for x, each in cells.items() if x in used}
            unused = {x: each for x, each in unused.items() if not is_made_from(each, parts)}
        for role, found in zip(roles, located, strict=True):
            read = [self.header[i] for i in found]
            is_remembered = inputs.trained_columns and self.has(*inputs.trained_columns)
            if role.chosen or inputs.options.dataset or is_remembered:
                continue
            if role.asks == "texts":
                require_whole_input(self.name, unused, read, role.flag, inputs.answers == "needed")
            elif role.asks == "labels":
                require_one_label_column(self.name, unused, read)
        return located

    def read(self, *roles: ColumnRole) -> Iterator[tuple[str, list[list[Any]]]]:
        """Yield each row's location, and its cells for each role."""
        if not self.header:
            return
        located = self.locate_all(*roles)
        pairs = list(zip(roles, located, strict=True))
        wanted = list(chain(*located))
        flagged = [(role.flag, i) for role, found in pairs for i in found if role.flag]
        if len({i for _, i in flagged}) < len(flagged):
            flags = " and ".join(dict.fromkeys(flag for flag, _ in flagged))
            raise LmkitError(f"{self.name}: one column is used twice; check {flags}")
        chosen = " ".join(f"{flag} {self.header[i]!r}" for flag, i in flagged)
        if chosen and self._inputs.rows is None:
            log.info("%s: reading %s", self.name, chosen)
        # Semicolons separate cells where the comma is the decimal mark.
        labels = [i for role, found in pairs for i in found if role.is_label]
        numeric = labels if self._delimiter == ";" else []
        absent = {self.header[i]: None for role, found in pairs if role.optional for i in found}
        absent |= {self.header[i]: None for x, found in pairs if x.is_joined for i in found[1:]}
        absent |= {self.header[i]: None for x, found in pairs if x.may_be_absent for i in found}
        # Label Studio leaves out the key where nothing was chosen.
        absent |= {self.header[i]: None for i in labels if self.has("annotation_id")}
        for where, row in self.rows():
            if self.is_keyed:
                keyed = absent | row
                row = {i: self._cell(keyed, self.header[i], where, i in labels) for i in wanted}
            for i in numeric:
                row[i] = _THOUSAND_OR_NOT.sub(r"\1.\2", row[i])
            yield where, [[row[i] for i in found] for found in located]

    def _cell(self, row: dict[str, Any], key: str, where: str, is_label: bool) -> Any:
        """A JSON object's value as text. A list or an object of labels is handed on as it is."""
        cell, is_file = row.get(key), self._inputs.rows is None
        if is_label and isinstance(cell, list | dict):
            return cell
        # doccano, and data for embedders, put even a lone text in a list.
        if is_file and isinstance(cell, list) and {type(x) for x in cell} == {str}:
            if cell[1:]:
                raise LmkitError(
                    f"{where}: {key!r} should be text, not {len(cell)} texts; give each its own row"
                )
            row = {key: cell[0]}
        return text_at(row, key, where, self._longest)

    def locate(self, role: ColumnRole) -> list[int]:
        names = role.chosen_names or next((names for names in role.usual if self.has(*names)), ())
        if not names and not role.optional:
            raise LmkitError(
                f"{self.name}: cannot tell which column to use; name it, or give its position, "
                f"with {role.flag}. The columns are: {self._listed()}"
                + advice_for_export(self.header)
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
        alike = [i for i, each in enumerate(self.header) if bare_name(each) == bare_name(name)]
        return exact or alike

    def _listed(self) -> str:
        return ", ".join(repr(name[:30]) for name in self.header[:20])


@lru_cache(256)
def _bare_names(names: Names) -> frozenset[str]:
    """Every table is asked for the same few, and each call from a program is a table."""
    return frozenset(map(bare_name, names))


def _implied_names(rows: list[list[str]], role: ColumnRole) -> list[str]:
    """Names for the columns if the first row is data, and none if it is a header."""
    first, wanted = rows[0] if rows else [], (*role.chosen_names, *chain(*role.usual))
    names = set(map(bare_name, first))
    if not first or names & PLAIN_NAMES or (_are_names(first, 1) and not _ID.fullmatch(first[0])):
        return []
    if names & {*KNOWN, *map(bare_name, wanted)} and not _NUMBER.fullmatch(first[0]):
        return []
    ids = [row[0].strip() for row in rows]
    has_ids = len(first) > 1 and len(set(ids)) == len(ids) and all(len(x.split()) == 1 for x in ids)
    numbered = [str(n) for n in range(1, len(first) + 1)]
    rest = numbered[has_ids:]
    is_one_text = not any(filled_cells(row[has_ids + 1 :]) for row in rows)
    return ["id"] * has_ids + (["text", *rest[1:]] if is_one_text else rest)


def _title_rows(rows: list[Any]) -> int:
    """How many rows are titles: lone cells above a row of several short names."""
    number = next((n for n, row in enumerate(rows) if filled_cells(row) > 1), 0)
    names = [cell.strip() for cell in rows[number] if cell.strip()] if number else []
    return number if _are_names(names, 3) else 0


def _are_names(cells: list[str], most_words: int) -> bool:
    return not any(
        len(cell.split()) > most_words or cell.endswith(tuple(".!?")) or _NUMBER.fullmatch(cell)
        for cell in cells
    )


def _are_single_words(cells: list[str]) -> bool:
    return all(cell.strip() and " " not in cell.strip() and not cell.isdecimal() for cell in cells)


def table_or_lines(path: Path, inputs: Inputs, role: ColumnRole) -> Table | Iterator[str]:
    """A table if the options, the suffix or the first line say so; else lines, or one document."""
    options, inputs.document = inputs.options, None
    if not role.chosen and (place := inputs.place_in_folder(path)):
        return iter([inputs.read_document(path, place)])
    if inputs.has_rows_only(path):
        return Table(path, inputs, main=role)
    lines, inputs.row = read_lines(path, options.encoding), None
    if options.input_format == "lines" and not role.chosen:
        return as_texts(lines, path)
    # Only up to the first text, as a person may have yet to type the rest.
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first = "".join(head[-1:])
    is_declared = role.chosen or options.header or inputs.suffix(path) in TABLE_SUFFIXES
    is_table = is_declared or is_json_object(first) or opens_json(first)
    if role.may_lack_header and first.count("\t") and _ID.fullmatch(first.partition("\t")[0]):
        is_table = True
    if not is_table and (delimiter := _delimiter_as_header(first, role)):
        head += (below := list(islice(lines, _SNIFFED_ROWS * (f"{delimiter} " in first))))
        is_table = _is_header(first, below, delimiter, path)
    lines = chain(head, lines)
    if is_table:
        return Table(path, inputs, lines, main=role)
    if (bare_name(first),) in {tuple(map(bare_name, names)) for names in role.usual}:
        log.warning(
            "%s: taking %r for a text; if it names a column, pass --header", name_of(path), first
        )
    return as_texts(lines, path)


def _delimiter_as_header(line: str, role: ColumnRole) -> str | None:
    for delimiter in "\t,;":
        cells, most_words = cells_of(line[:500], delimiter), 1 if f"{delimiter} " in line else 3
        names = set(map(bare_name, cells))
        has_usual = any(set(map(bare_name, usual)) <= names for usual in role.usual)
        if len(cells) > 1 and has_usual and _are_names(cells, most_words):
            return delimiter
    return None


def _is_header(line: str, below: list[str], delimiter: str, path: Path) -> bool:
    """Whether `line` is a header. With spaces after its commas, the lines below have a say."""
    cells, is_sentence = cells_of(line, delimiter), line[0].isupper() and line[1:].islower()
    is_named = len(KNOWN & set(map(bare_name, cells))) > 1 or PLAIN_NAMES & set(cells)
    if f"{delimiter} " not in line or (is_named and not is_sentence):
        return True
    rows = [cells_of(each, delimiter) for each in below if each.strip()]
    is_even = all(len(row) == len(cells) for row in rows)
    columns = zip(*rows, strict=True) if is_even else ()
    if any(len(set(x)) < len(x) or all(map(_NUMBER.fullmatch, x)) for x in columns):
        return True
    problem = f"{name_of(path)}: its first line, {line!r}, may be a text or a header"
    if is_even and (is_named or not is_sentence):
        raise LmkitError(f"{problem}; pass --input-format lines or --input-format csv")
    log.warning("%s; it is taken for a text. See --input-format", problem)
    return False
