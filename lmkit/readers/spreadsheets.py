"""Reads the rows of Excel's and LibreOffice's files."""

from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from lmkit.errors import LmkitError
from lmkit.files import explaining_os_errors
from lmkit.progress import log


def is_spreadsheet(path: Path) -> bool:
    """Some programs give the name .xls to a file of text."""
    if path.suffix.lower() not in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods") or not path.is_file():
        return False
    with explaining_os_errors(f"read {path}"), path.open("rb") as file:
        return file.read(2) in (b"PK", b"\xd0\xcf")


def spreadsheet_rows(path: Path) -> list[list[str]]:
    """Those of the first sheet that is shown and has any."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            shown = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible]
            filled = [sheet for sheet in map(book.get_sheet_by_name, shown) if sheet.height]
            rows = filled[0].to_python(skip_empty_area=False) if filled else []
    except (CalamineError, OSError) as error:
        raise LmkitError(f"cannot read {path} as a spreadsheet: {error}") from error
    if others := ", ".join(repr(sheet.name) for sheet in filled[1:]):
        log.warning("%s: reading the sheet %r, and not %s", path, filled[0].name, others)
    return [[_as_shown(cell) for cell in row] for row in rows]


def _as_shown(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
