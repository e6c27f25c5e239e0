"""Reads a glossary of terms, and a list of banned phrases."""

import re
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import bare_name
from lmkit.io.readers.dialects import HeaderNames
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.lines import TABLE_SUFFIXES, line_of, name_of, read_lines, suffix_of
from lmkit.io.readers.rows import read_rows
from lmkit.io.readers.spreadsheets import is_spreadsheet
from lmkit.progress import log

_SOURCE_NAMES = {"source", "src", "term", "sourceterm"}
_TARGET_NAMES = {"target", "tgt", "translation", "targetterm"}
_LANGUAGE = re.compile(
    "(?i)(ar|bg|cs|da|de|el|en|es|fi|fr|he|hi|hu|it|ja|ko|nl|pl|pt|ro|ru|sv|tr|uk|zh)([-_][a-z]+)?"
    "|arabic|chinese|czech|dutch|english|french|german|hindi|italian|japanese|korean|polish"
    "|portuguese|romanian|russian|spanish|swedish|turkish|ukrainian"
)


def read_phrases(path: Path, encoding: str) -> list[str]:
    """One on each line that is not empty, or in a table's first column."""
    if suffix_of(path) in TABLE_SUFFIXES or is_spreadsheet(path):
        return [next(filter(None, map(str.strip, cells))) for _, cells in _rows(path, encoding)]
    return [line.strip() for line in read_lines(path, encoding) if line.strip()]


def _rows(path: Path, encoding: str) -> list[tuple[int, list[str]]]:
    inputs, names = Inputs(ReadOptions(encoding), (str(path),)), _SOURCE_NAMES | _TARGET_NAMES
    found, _ = read_rows(path, inputs, read_lines(path, encoding), HeaderNames(frozenset(names)))
    rows = list(found)
    if any(isinstance(cells, dict) for _, cells in rows):
        raise LmkitError(f"{name_of(path)} has to be text, CSV, TSV or a spreadsheet")
    return [(number, cells) for number, cells in rows if any(map(str.strip, cells))]


def read_glossary(path: Path, encoding: str) -> dict[str, str]:
    """A table whose rows have a source term and its target term, with or without a header."""
    rows = _rows(path, encoding)
    places, glossary = [0, 1], dict[str, str]()
    if rows and (header := _header_places(rows[0][1])):
        log.info("%s: taking %s for a header", name_of(path), " and ".join(rows[0][1][:2]))
        places, rows = header, rows[1:]
    for number, cells in rows:
        source, target = ("".join(cells[n : n + 1]).strip() for n in places)
        if not (source and target):
            problem = "a row needs a term and its translation; remove any title"
            raise LmkitError(f"{line_of(path, number)}: {problem}")
        if glossary.setdefault(source, target) != target:
            raise LmkitError(f"{line_of(path, number)}: {source!r} has another translation above")
    if not glossary:
        raise LmkitError(f"{name_of(path)} holds no terms")
    return glossary


def _header_places(cells: list[str]) -> list[int] | None:
    names = list(map(bare_name, cells))
    sides = [[n for n, x in enumerate(names) if x in own] for own in (_SOURCE_NAMES, _TARGET_NAMES)]
    if all(sides):
        return [places[0] for places in sides]
    is_languages = len(cells) > 1 and all(_LANGUAGE.fullmatch(x.strip()) for x in cells[:2])
    return [0, 1] if is_languages else None
