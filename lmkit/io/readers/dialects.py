"""Finds a table's header, its separator and whether it is quoted."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from lmkit.io.readers.column_names import PLAIN_NAMES, bare_name

ONE_COLUMN = "\x1f"
"""The separator of a table that has none."""
SNIFFED_LINES = 200
_MOST_TITLE_ROWS = 8


@dataclass(frozen=True)
class HeaderNames:
    """The column names that a header is recognised by. With none, no header is looked for."""

    known: frozenset[str] = frozenset()
    chosen: frozenset[str] = frozenset()

    def count(self, cells: list[str]) -> int:
        names = set(map(bare_name, cells))
        return 2 * len(names & self.chosen) if self.chosen else len(names & self.known)


def find_header(rows: list[list[str]], names: HeaderNames) -> tuple[int, bool] | None:
    """The header's index among rows that are not empty, and whether it is beyond doubt.

    Data can hold a column's name too, so a later row has to be the better header by far.
    """
    counts, widths = list(map(names.count, rows)), list(map(len, rows))

    def is_clear(place: int) -> bool:
        return widths[place] > 1 and counts[place] > _is_prose(rows[place])

    if not rows or is_clear(0):
        return (0, True) if rows else None
    for place in range(1, min(len(rows), _MOST_TITLE_ROWS)):
        is_plain = counts[place] > 1 or bool(PLAIN_NAMES & set(map(bare_name, rows[place])))
        is_apart = filled_cells(rows[0]) < 2 or widths[0] != widths[place] or _is_prose(rows[0])
        fits = widths[place + 1 : place + 2] in ([], [widths[place]])
        if counts[0] and _is_prose(rows[place]):
            continue
        if is_clear(place) and fits and (is_plain or is_apart):
            return place, True
        if counts[place] and is_plain and place == 1 and not counts[0]:
            return place, False
    return (0, False) if counts[0] else None


def _is_prose(cells: list[str]) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])


def filled_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header_line(
    head: list[str], delimiters: str, names: HeaderNames
) -> tuple[int, str] | None:
    """The number of lines above the header, and the delimiter that shows the names in it."""
    lines = [line[:10_000].replace("\r", " ") for line in head]
    options = []
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter)
        rows, starts, start = [], [], 0
        with suppress(csv.Error):
            for row in reader:
                if filled_cells(row):
                    rows.append([cell.replace('"', "") for cell in row])
                    starts.append(start)
                start = reader.line_num
        if found := find_header(rows, names):
            place, is_clear = found
            mark = delimiter if len(rows[place]) > 1 or delimiter == "\t" else ONE_COLUMN
            rank = is_clear, -starts[place], names.count(rows[place])
            options.append((rank, starts[place], mark))
    return max(options, key=lambda option: option[0])[1:] if options else None


def cells_of(line: str, delimiter: str) -> list[str]:
    """Split a line into cells roughly, with no regard to quoting."""
    return [cell.strip(' "') for cell in line[:10_000].split(delimiter)]


def likeliest_delimiter(suffix: str, head: list[str]) -> str:
    """The delimiter that gives the most rows an equal number of cells, as a title may mislead."""
    if "\t" in head[0] and suffix != ".csv":
        return "\t"
    usual = "\t" if suffix == ".tsv" else ","
    if usual == "\t" and (any("\t" in line for line in head) or ", " in head[0]):
        return usual
    rows = "".join("\n".join(head).split('"')[::2]).split("\n")

    def agreement(delimiter: str) -> tuple[int, int]:
        counts = Counter(filter(None, (row.count(delimiter) for row in rows)))
        return max(counts.values(), default=0), re.sub(r"\d,\d", "", rows[0]).count(delimiter)

    agreeing, in_first = agreement(best := max(",;\t|", key=agreement))
    return best if in_first or (usual == "," and agreeing > max(len(rows) - 3, 1)) else usual


def is_quoted_tsv(head: list[str]) -> bool:
    """Whether quotation marks are used as a CSV writer uses them, and only so."""
    text = "\n".join(head)
    if '"' not in text:
        return False
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader((line + "\n" for line in head), delimiter="\t", strict=True))
    except csv.Error as error:
        if len(head) < SNIFFED_LINES // 2 or "end of data" not in str(error):
            return False
    if len(rows) < len(head) and len({line.count("\t") for line in head}) == 1:
        return False
    cells = [cell for row in rows for cell in row]
    escaped = ['"' + cell.replace('"', '""') + '"' for cell in cells if set(cell) & set('"\n\t')]
    all_quoted = head[0].startswith('"') and '"\t"' in head[0]
    consistent = len({len(row) for row in rows}) == 1 and all(cell in text for cell in escaped)
    return consistent and (all_quoted or bool(escaped))
