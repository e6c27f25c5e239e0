"""Reads the inputs that a program passes, through the readers of the command line."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import KNOWN
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.values import text_at
from lmkit.options import option
from lmkit.tasks.schema import Schema


@dataclass(frozen=True)
class TextColumnOptions:
    text_column: tuple[str, ...] = option((), "The columns of a data frame that hold the texts.")


def as_input_list(inputs: Any) -> tuple[list[Any], bool]:
    """The inputs of `predict` as a list, and whether they were given as several."""
    if hasattr(inputs, "iloc") and inputs.ndim == 1 and KNOWN & set(map(str, inputs.index)):
        return [inputs.to_dict()], False  # One row of a data frame.
    if hasattr(inputs, "columns"):  # Looping over a data frame would give its columns' names.
        return inputs.to_dict("records"), True
    if is_several(inputs) and not isinstance(inputs, tuple):
        return list(inputs), True
    return [inputs], False


def as_rows(inputs: list[Any], schema: Schema, columns: TextColumnOptions) -> Inputs:
    """Inputs as the rows of a table, which the readers of the command line then take."""
    rows = [_as_row(each, schema, f"input {n}") for n, each in enumerate(inputs, 1)]
    return Inputs(ReadOptions(text_column=columns.text_column), rows=rows, answers="ignored")


def is_several(inputs: Any) -> bool:
    return isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping)


def as_text_list(inputs: Any, kind: str) -> list[str]:
    """A missing value is an empty text, as an empty cell is."""
    if hasattr(inputs, "columns"):
        raise LmkitError(f"pass the data frame's column of {kind}s, and not all of it")
    listed = enumerate(inputs if is_several(inputs) else [inputs], 1)
    return [text_at({kind: each}, kind, f"{kind} {number}") for number, each in listed]


def as_prefixes(prefix: Any, count: int) -> list[str]:
    """One for each of so many inputs, from one for all of them or a list."""
    starts = as_text_list(prefix, "prefix") * (1 if is_several(prefix) else count)
    if len(starts) != count:
        raise LmkitError(f"there are {count:,} inputs but {len(starts):,} texts in prefix")
    return starts


def _as_row(given: Any, schema: Schema, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        parts = list(given) if is_several(given) else [given]
        if not (given := schema.row_of(parts) if is_several(given) else {"text": given}):
            raise LmkitError(f"{where}: this task takes no {len(parts)} texts; see docs/api.md")
    if not given:
        raise LmkitError(f"{where}: the dictionary is empty")
    return {str(name): list(x) if is_several(x) else x for name, x in given.items()}
