"""Takes texts and lists out of a JSON object, or out of a row that a program has passed."""

import ast
import json
import re
import reprlib
from contextlib import suppress
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.readers.lines import within_limit

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_NUMPY = re.compile(
    rf"""({_QUOTED}|[\d.\]]++)(\s++(?=['"\d\[-]))?|\b(?:np\.\w+|array)(?=\()|,\s*dtype=[^)]*"""
)
"""An item, and the space that stands for a comma after it; or the name of a type."""
_SAVED_LIST = re.compile(r"""\s*\[\s*(['"\[{(\]]|np\.|-?[\d.]+[\s,]|\d\])""")


def parse_literal(cell: Any) -> Any:
    """The list or object in a cell, as JSON, Python or NumPy spell it, or else the cell itself."""
    if not (isinstance(cell, str) and (text := cell.strip()).startswith(tuple("[{("))):
        return cell
    as_python = _NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), text)
    for parse, spelled in ((json.loads, text), (ast.literal_eval, as_python)):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(spelled), dict | list):
                return value
            if isinstance(value, tuple | set):
                return sorted(value) if isinstance(value, set) else list(value)
    return cell


def list_in(cell: Any) -> Any:
    """The list that a cell spells, or else the cell. `(1, 2)` and `[sic]` stay text."""
    return parse_literal(cell) if isinstance(cell, str) and _SAVED_LIST.match(cell) else cell


def text_at(row: Any, key: str | int, where: str, longest: int | None = None) -> str:
    """A JSON value as the text that a table would have for it."""
    try:
        value = row[key]
    except (KeyError, IndexError, TypeError):
        raise LmkitError(f"{where}: {key!r} is missing") from None
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple | dict):
        raise LmkitError(f"{where}: {key!r} should be text or a number, not {short_repr(value)}")
    # Data frames mark a missing value with one that is not equal to itself.
    if value is None or (value == value) is not True:
        return ""
    value = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    text = json.dumps(value) if isinstance(value, int | float) else str(value)
    try:
        within_limit(text, where, longest).encode()
    except UnicodeEncodeError:
        raise LmkitError(f"{where}: {key!r} is not valid Unicode") from None
    return text


def short_repr(value: Any) -> str:
    return reprlib.repr(value)[:80]


def list_at(row: Any, key: str, where: str) -> list[Any]:
    if not isinstance(row, dict) or not isinstance(row.get(key), list):
        raise LmkitError(f"{where}: {key!r} should be a list")
    return row[key]


def texts_at(row: Any, key: str, where: str) -> tuple[str, ...]:
    return tuple(text_at({key: value}, key, where) for value in list_at(row, key, where))
