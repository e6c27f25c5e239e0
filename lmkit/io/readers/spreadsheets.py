"""Reads the rows of Excel's and LibreOffice's files."""

import re
import zipfile
from collections.abc import Iterable
from datetime import datetime
from functools import reduce
from itertools import groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path

from python_calamine import CalamineWorkbook, SheetVisibleEnum

from lmkit.errors import LmkitError
from lmkit.io.files import explaining_os_errors
from lmkit.progress import log

_Cells = dict[tuple[int, int], str]
"""By row and column, counted from 0."""
_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')
_WIDEST_GAP, _ROWS_FOR_A_TITLE = 16, 5


def is_spreadsheet(path: Path) -> bool:
    """Whether both suffix and content say so, as some programs name a file of text .xls."""
    if path.suffix.lower() not in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods") or not path.is_file():
        return False
    with explaining_os_errors(f"read {path}"), path.open("rb") as file:
        return file.read(2) in (b"PK", b"\xd0\xcf")


def spreadsheet_rows(path: Path) -> list[list[str]]:
    """The rows of the first visible sheet that has any. An empty row may be an empty list."""
    try:
        sheets = _streamed(path) if _is_mostly_empty(path) else _loaded(path)
    except Exception as error:  # The archive, its XML and the two libraries share no class.
        raise LmkitError(f"cannot read {path} as a spreadsheet: {error}") from error
    if not (filled := {name: cells for name, cells in sheets.items() if cells}):
        return []
    first, *others = filled
    if twin := next((x for x in others if _header(filled[x]) == _header(filled[first])), None):
        raise LmkitError(
            f"{path}: the sheets {first!r} and {twin!r} have the same columns, and lmkit reads one "
            "sheet. Join them, hide all but one, or save each as a file of its own"
        )
    if skipped := ", ".join(map(repr, others)):
        remedy = "to read another, move it to the front"
        log.warning("%s: reading the sheet %r, and not %s; %s", path, first, skipped, remedy)
    cells = filled[first]
    columns = sorted({column for _, column in cells})
    width = 1 + next((a for a, b in pairwise(columns) if b - a > _WIDEST_GAP), columns[-1])
    if stray := sum(column >= width for _, column in cells):
        log.warning("%s: leaving out %d cells that lie far to the right of the table", path, stray)
    used = {row for row, column in cells if column < width}
    return [
        [cells.get((row, column), "") for column in range(width)] if row in used else []
        for row in range(max(used) + 1)
    ]


def _header(cells: _Cells) -> set[str]:
    """The names in the fullest of the first rows, as a title may stand above them."""
    rows = islice(groupby(cells, key=itemgetter(0)), _ROWS_FOR_A_TITLE)
    return max(({cells[x].strip().casefold() for x in row} for _, row in rows), key=len)


def _is_mostly_empty(path: Path) -> bool:
    """Whether a stray cell makes a sheet span far more cells than calamine has memory for."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                if corner := _DIMENSION.search(file.read(4096)):
                    columns = reduce(lambda n, letter: 26 * n + letter - 64, corner[1], 0)
                    if columns * int(corner[2]) > max(member.file_size, 1 << 20):
                        return True
    return False


def _loaded(path: Path) -> dict[str, _Cells]:
    with CalamineWorkbook.from_path(path) as book:
        shown = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible]
        return {
            x: _filled(book.get_sheet_by_name(x).to_python(skip_empty_area=False)) for x in shown
        }


def _streamed(path: Path) -> dict[str, _Cells]:
    """Read with openpyxl, which is slower than calamine but takes no memory for empty cells."""
    from openpyxl import load_workbook

    with path.open("rb") as file:
        book = load_workbook(file, read_only=True, data_only=True)
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in shown:
            sheet.reset_dimensions()
        return {sheet.title: _filled(sheet.values) for sheet in shown}


def _filled(rows: Iterable[Iterable[object]]) -> _Cells:
    return {
        (row, column): _as_shown(cell)
        for row, cells in enumerate(rows)
        for column, cell in enumerate(cells)
        if cell not in (None, "")
    }


def _as_shown(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime):
        return str(cell).removesuffix(" 00:00:00")
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
