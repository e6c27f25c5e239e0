"""Reads corpora and queries, what a search has found, and judgements of relevance."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import DOCUMENTS, any_one_of
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labelled import as_number
from lmkit.io.readers.lines import line_of, name_of, read_lines
from lmkit.io.readers.tables import ColumnRole, Table, table_or_lines
from lmkit.io.readers.values import list_at, text_at

_BODIES = (*DOCUMENTS, *any_one_of("passage abstract"))
PASSAGES = (*(("title", *body) for body in _BODIES), *_BODIES, ("question", "answer"))
QUERIES = any_one_of("query text question sentence")
_JUDGEMENTS = [
    any_one_of(names) for names in ("query-id qid", "corpus-id doc-id", "score relevance grade")
]
_IDS = any_one_of("id doc_id query_id qid pid docno corpus_id passage_id")
_TREC_MARKUP = re.compile(r"(?i)\s*<(top|doc|topics?)\b[^>]*>\s*")


class Text(NamedTuple):
    """A query or a document, with its id if the file gives one."""

    text: str
    id: str | None
    is_file: bool = False
    """It is a whole file, and keeps the space at its start, so that offsets are the file's."""


def read_texts(inputs: Inputs, role: ColumnRole) -> Iterator[Text]:
    """Yield queries or documents. Several columns, such as a title and a text, are joined."""
    role = replace(role, may_lack_header=True)
    for path in inputs.files:
        if not isinstance(table := table_or_lines(path, inputs, role), Table):
            for line in table:
                if _TREC_MARKUP.fullmatch(line) and not inputs.options.input_format:
                    raise LmkitError(
                        f"{name_of(path)} is in TREC's markup; save each id and text as TSV"
                    )
                yield (
                    Text(line, inputs.document, True)
                    if inputs.document
                    else Text(line.strip(), None)
                )
            continue
        for _, (cells, ids) in table.read(role, ColumnRole("", None, _IDS, optional=True)):
            yield Text(" ".join(filter(None, map(str.strip, cells))), ids[0] if ids else None)


class Ranking(list[str]):
    """A query's documents, the best first."""

    query_id: str | None = None
    """If both it and its documents have ids of their own."""


def read_hits(inputs: Inputs) -> dict[str, Ranking]:
    """Each query's ranking. With no ids, queries and documents go by their places, from 0."""
    found: dict[str, Ranking] = {}
    for path in inputs.files:
        lines = list(read_lines(path, inputs.options.encoding))
        if run := _trec_rows(path, lines, 6) or _ranked_rows(path, lines):
            found |= _trec_run(run)
            continue
        for where, row in Table(path, inputs, lines).rows():
            hits = list_at(row, "hits", where)
            if (query := text_at(row, "id", where) if "id" in row else str(len(found))) in found:
                raise LmkitError(f"{where}: an earlier query has the id {query!r} too")
            keys = ["id" if isinstance(hit, dict) and "id" in hit else "index" for hit in hits]
            found[query] = Ranking(text_at(*each, where) for each in zip(hits, keys, strict=True))
            found[query].query_id = query if "id" in row and "index" not in keys else None
    return found


def _trec_run(rows: list[tuple[str, list[str]]]) -> dict[str, Ranking]:
    """Rank a TREC run as trec_eval does: by the scores and then the ids, and not by the ranks."""
    found: dict[str, Ranking] = {}
    scored = ((as_number(x[4], where), x[2], x[0]) for where, x in rows)
    for _, document, query in sorted(scored, reverse=True):
        found.setdefault(query, Ranking()).append(document)
        found[query].query_id = query
    return found


def _ranked_rows(path: Path, lines: list[str]) -> list[tuple[str, list[str]]]:
    """MS MARCO's query, document and rank, as TREC's columns. Empty for a file in another form."""
    rows = [line.split("\t") for line in lines if line.strip()]
    if not all(len(cells) == 3 and cells[2].strip().isdecimal() for cells in rows):
        return []
    return [(name_of(path), [x[0], "Q0", x[1], x[2], f"-{x[2].strip()}", ""]) for x in rows]


def _trec_rows(path: Path, lines: list[str], width: int) -> list[tuple[str, list[str]]]:
    """A TREC file's rows, or none for another form. Column 2 is a round's number, or Q0."""
    rows = [(line_of(path, n), x.split()) for n, x in enumerate(lines, 1) if x.strip()]
    if not (rows and len(rows[0][1]) == width and re.fullmatch(r"Q?[\d.]+", rows[0][1][1])):
        return []
    for where, cells in rows:
        if len(cells) != width:
            raise LmkitError(f"{where}: {len(cells)} columns, where TREC's form has {width}")
    return rows


def read_judgements(inputs: Inputs) -> dict[str, dict[str, float]]:
    """Each query's relevance grades, from TREC's qrels or a table with a header, as BEIR has."""
    grades: dict[str, dict[str, float]] = {}
    for path in inputs.files:
        for where, query, document, grade in _judgements(path, inputs):
            grades.setdefault(query.strip(), {})[document.strip()] = as_number(grade.strip(), where)
    return grades


def _judgements(path: Path, inputs: Inputs) -> Iterator[tuple[str, str, str, str]]:
    lines = [] if inputs.has_rows_only(path) else list(read_lines(path, inputs.options.encoding))
    if rows := _trec_rows(path, lines, 4):
        return ((where, query, document, grade) for where, (query, _, document, grade) in rows)
    table = Table(path, inputs, lines)
    if missing := [x[0][0] for x in _JUDGEMENTS if not any(table.has(*name) for name in x)]:
        raise LmkitError(f"{table.name} is not in TREC's form, and has no column {missing[0]}")
    roles = (ColumnRole("", None, names) for names in _JUDGEMENTS)
    return ((where, a, b, c) for where, ((a,), (b,), (c,)) in table.read(*roles))
