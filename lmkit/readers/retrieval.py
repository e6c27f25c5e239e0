"""Reads corpora and queries, what a search has found, and judgements of relevance."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lmkit.errors import LmkitError
from lmkit.readers.column_names import DOCUMENTS, any_one_of
from lmkit.readers.inputs import Inputs
from lmkit.readers.lines import name_of, read_lines
from lmkit.readers.tables import ColumnRole, Table, list_at, table_or_lines, text_at

PASSAGES = (("title", "text"), *DOCUMENTS, *any_one_of("passage"), ("question", "answer"))
QUERIES = any_one_of("query text question sentence")
_IDS = any_one_of("id doc_id query_id qid")


class Text(NamedTuple):
    text: str
    id: str | None


def read_texts(inputs: Inputs, role: ColumnRole) -> Iterator[Text]:
    """Several columns, such as a title and a text, are joined."""
    for path in inputs.files:
        if not isinstance(table := table_or_lines(path, inputs, role), Table):
            yield from (Text(line.strip(), None) for line in table)
            continue
        for _, (cells, ids) in table.read(role, ColumnRole("", None, _IDS, optional=True)):
            yield Text(" ".join(filter(None, map(str.strip, cells))), ids[0] if ids else None)


def read_hits(inputs: Inputs) -> dict[str, list[str]]:
    """With no ids of their own, queries and documents go by their places, from 0."""
    found: dict[str, list[str]] = {}
    for where, row in (each for path in inputs.files for each in Table(path, inputs).rows()):
        hits = list_at(row, "hits", where)
        if (query := text_at(row, "id", where) if "id" in row else str(len(found))) in found:
            raise LmkitError(f"{where}: an earlier query has the id {query!r} too")
        keys = ("id" if isinstance(hit, dict) and "id" in hit else "index" for hit in hits)
        found[query] = [text_at(hit, key, where) for hit, key in zip(hits, keys, strict=True)]
    return found


def read_judgements(inputs: Inputs) -> dict[str, dict[str, int]]:
    """TREC's four columns, or BEIR's three under a header."""
    grades: dict[str, dict[str, int]] = {}
    for path in inputs.files:
        has_begun = False
        for number, line in enumerate(read_lines(path, inputs.options.encoding), 1):
            if not line.strip(" \t,;"):
                continue
            mark = (
                "\t"
                if "\t" in line
                else None
                if len(line.split()) > 2
                else ";"
                if ";" in line
                else ","
            )
            cells = [cell.strip().strip('"') for cell in line.strip().strip(",;").split(mark)]
            if len(cells) in (3, 4) and re.fullmatch(r"-?\d+(\.0+)?", cells[-1], re.ASCII):
                grades.setdefault(cells[0], {})[cells[-2]] = int(float(cells[-1]))
                has_begun = True
            elif has_begun or number > 5:
                raise LmkitError(
                    f"{name_of(path)}, line {number}: expected a query, a document and a grade"
                )
    return grades
