"""Reads rows that have a query, documents that answer it, and documents that do not."""

import re
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import any_one_of, bare_name
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.records import Labelled
from lmkit.io.readers.tables import ColumnRole, Table
from lmkit.io.readers.values import list_in, text_at

QUESTIONS = any_one_of("query question anchor")
_POSITIVES = any_one_of(
    "positive positives pos positive_passages positive_ctxs document passage context answer"
)
_NEGATIVES = re.compile(r"(hard)?neg(ative)?(s|passages|ctxs)?\d*")


class Candidates(NamedTuple):
    query: str
    positives: list[str]
    negatives: list[str]
    where: str


def negative_columns(table: Table, inputs: Inputs) -> tuple[str, ...]:
    if chosen := inputs.options.text_column:
        return chosen[2:]
    return tuple(name for name in table.header if _NEGATIVES.fullmatch(bare_name(name)))


def read_candidates(
    table: Table,
    inputs: Inputs,
    query: ColumnRole,
    positive: ColumnRole,
    negatives: tuple[str, ...],
) -> Iterator[Candidates]:
    """A cell of documents may hold one, or a list."""
    roles = query, positive, ColumnRole(positive.flag, negatives, (), True, is_label=True)
    for where, ((asked,), right, wrong) in table.read(*roles):
        positives, others = (
            [x for cell in own for x in texts_in(cell, where) if x] for own in (right, wrong)
        )
        if asked.strip() and positives:
            yield Candidates(asked.strip(), positives, others, where)
        else:
            inputs.counts["dropped for having no query or no positive"] += 1


def roles_of(query: Any, positive: Any, flags: tuple[str, str]) -> tuple[ColumnRole, ColumnRole]:
    """Those of a query and its positives, from the columns that the user has chosen, if any."""
    return ColumnRole(flags[0], query, QUESTIONS), ColumnRole(
        flags[1], positive, _POSITIVES, is_label=True
    )


def for_training(table: Table, inputs: Inputs) -> Iterator[Candidates]:
    chosen = inputs.options.text_column
    roles = roles_of(chosen[:1], chosen[1:2], ("--text-column",) * 2)
    return read_candidates(table, inputs, *roles, negative_columns(table, inputs))


def texts_in(cell: Any, where: str) -> list[str]:
    """A document may be an object with a text, and perhaps a title."""
    items = value if isinstance(value := list_in(cell), list) else [cell]
    rows = [item if isinstance(item, dict) else {"text": item} for item in items]
    parts = (
        [text_at(row, x, where) for x in ("title", "text") if x in row or x == "text"]
        for row in rows
    )
    return [" ".join(filter(None, map(str.strip, each))) for each in parts]


def has_several(table: Table, inputs: Inputs) -> bool:
    """Whether its rows may have more than one positive, or another number of negatives than one."""
    negatives = negative_columns(table, inputs)
    if not (inputs.options.text_column or any(table.has(*name) for name in QUESTIONS)):
        return False
    named = {*map(bare_name, (*negatives, *inputs.options.text_column[1:2]))}
    named |= set() if inputs.options.text_column else {bare_name(x) for (x,) in _POSITIVES}
    cells = (row[x] for row in table.sample for x in row if bare_name(x) in named)
    return len(negatives) > 1 or any(isinstance(list_in(cell), list) for cell in cells)


def as_matches(table: Table, inputs: Inputs) -> Iterator[Labelled]:
    """A pair or a triplet for each of a row's documents on its longer side."""
    has_negatives = bool(negative_columns(table, inputs))
    for query, positives, negatives, where in for_training(table, inputs):
        if has_negatives and not negatives:
            # The in-batch loss passes over a negative that is the row's own positive.
            inputs.counts["rows with no negative"] += 1
            negatives = positives
        sides = [positives, negatives][: 1 + has_negatives]
        for documents in islice(zip(*map(cycle, sides), strict=True), max(map(len, sides))):
            yield Labelled((query, *documents), None, where, where)


def require_negatives(table: Table, inputs: Inputs) -> None:
    if not negative_columns(table, inputs):
        raise LmkitError(
            f"{table.name} has neither negatives nor a column of grades, and a reranker learns "
            "from those. `lmkit search --mine-negatives 4` finds some; see also --label-column"
        )
