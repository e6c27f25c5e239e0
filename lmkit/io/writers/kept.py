"""Copies an input's columns into its result."""

from typing import Any

from lmkit.errors import unknown
from lmkit.io.readers.column_names import bare_name
from lmkit.io.readers.inputs import Inputs
from lmkit.progress import log

_ALL = "all"


class KeptColumns:
    """The columns that --keep-column copies from each input into its result."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._seen: dict[str, str] = {}
        self._renamed: set[str] = set()

    def of_latest(self, inputs: Inputs, text: str) -> dict[str, Any]:
        """Those of the input last read. One that is no row of a table has one column, `text`."""
        return self.of_row(*inputs.row or (["text"], [text]))

    def of_row(self, names: list[str], cells: list[Any]) -> dict[str, Any]:
        if not self._names:
            return {}
        row: dict[str, Any] = {}
        for place, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            if name in row:  # A spreadsheet may have thousands of columns with no name.
                name = f"input_{name}" if name and f"input_{name}" not in row else f"column_{place}"
            row[_free_name(name, row)] = cell
        if _ALL in self._names and _ALL not in row:
            return row
        # Not every JSON object need have every key.
        return {(own := self._spelling(name, list(row))): row.get(own) for name in self._names}

    def beside(self, result: dict[str, Any], kept: dict[str, Any]) -> dict[str, Any]:
        """Merge kept columns into a result, whose own fields come first and keep their names."""
        joined = dict(result)
        for name, cell in kept.items():
            if name == "id" and result.get(name) == cell:  # A document's result has it already.
                continue
            joined[own := _free_name(name, joined | kept) if name in result else name] = cell
            if own != name and name not in self._renamed:
                self._renamed.add(name)
                log.warning("the results have a field %r, so that column is kept as %r", name, own)
        return joined

    def _spelling(self, name: str, columns: list[str]) -> str:
        if name not in self._seen:
            alike = [each for each in columns if bare_name(each) == bare_name(name)]
            placed = columns[int(name) - 1 :][:1] if name.isdecimal() and int(name) else []
            if not (found := [name] * (name in columns) or alike or placed):
                raise unknown("--keep-column", name, columns[:20])
            self._seen[name] = found[0]
        return self._seen[name]


def _free_name(name: str, taken: dict[str, Any]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
