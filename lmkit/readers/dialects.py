"""Finds a table's header, its separator and whether it is quoted."""

import csv
import re
from collections import Counter

from lmkit.readers.column_names import bare_name

ONE_COLUMN = "\x1f"
"""The separator of a table that has none."""
SNIFFED_LINES = 200
_MOST_TITLE_ROWS = 8


def find_header(rows: list[tuple[list[str], bool]], known: set[str]) -> int | None:
    """The place of the row that names known columns. Each comes with whether it reads as prose."""

    def likeness(place: int) -> tuple[bool, int, bool]:
        cells, is_prose = rows[place]
        count = len(known & set(map(bare_name, cells)))
        return count > 0 and not is_prose, count, sum(bool(cell.strip()) for cell in cells) > 1

    best = max(range(len(rows)), key=likeness, default=None)
    return best if best is not None and likeness(best)[1] else None


def find_header_line(head: list[str], delimiters: str, known: set[str]) -> tuple[int, str] | None:
    """Its place, and the separator that shows the names in it."""
    places = [place for place, line in enumerate(head) if line.strip(f' "{delimiters}')]
    ways = [(place, each) for place in places[:_MOST_TITLE_ROWS] for each in delimiters]
    rows = [(cells_of(head[place], each), f"{each} " in head[place]) for place, each in ways]
    if (found := find_header(rows, known)) is None:
        return None
    place, delimiter = ways[found]
    return place, delimiter if len(rows[found][0]) > 1 or delimiter == "\t" else ONE_COLUMN


def cells_of(line: str, delimiter: str) -> list[str]:
    """Roughly, as for a header."""
    return [cell.strip(' "') for cell in line[:10_000].split(delimiter)]


def likeliest_delimiter(suffix: str, head: list[str]) -> str:
    """The one that gives the most rows an equal number of cells, as a title may mislead."""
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
