"""Reads a reranker's data: pairs of a query and a document, each with a grade of relevance."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers import candidates
from lmkit.io.readers.column_names import LABELS, TEXTS, any_one_of, folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labelled import as_number, label_role, text_role
from lmkit.io.readers.records import Labelled
from lmkit.io.readers.tables import Table
from lmkit.io.readers.values import list_in, text_at

_DOCUMENTS = any_one_of("document documents docs doc passage passages text texts answer context")
PAIRS = (
    *((*query, *document) for query in candidates.QUESTIONS for document in _DOCUMENTS),
    *(names for names in TEXTS if len(names) == 2),
)
_GRADES = (*any_one_of("relevance grade grades scores relevant"), *LABELS)
_WORDS = dict.fromkeys(("true", "yes", "relevant", "positive"), "1")
_WORDS |= dict.fromkeys(("false", "no", "irrelevant", "not relevant", "negative"), "0")


def read_graded(inputs: Inputs) -> Iterator[Labelled]:
    """A positive has the grade 1, and a negative 0."""
    for path in inputs.files:
        table = Table(path, inputs)
        for pair in _pairs(table, inputs) if table.header else ():
            inputs.counts["pairs"] += 1
            yield pair


def _pairs(table: Table, inputs: Inputs) -> Iterator[Labelled]:
    grades = replace(label_role(inputs, optional=False), usual=_GRADES)
    has_grades = grades.chosen or any(table.has(*name) for name in _GRADES)
    if candidates.negative_columns(table, inputs) or not has_grades:
        candidates.require_negatives(table, inputs)
        for query, positives, negatives, where in candidates.for_training(table, inputs):
            for grade, documents in (("1", positives), ("0", negatives)):
                yield from (Labelled((query, each), grade, where, where) for each in documents)
        return
    texts = replace(text_role(inputs), usual=PAIRS, is_label=True)
    if len(texts.chosen_names) == 1:
        raise LmkitError("give --text-column twice: for the query, and then for the document")
    for where, ((query, documents), (cell,)) in table.read(texts, grades):
        listed, own = candidates.texts_in(documents, where), _grades(cell, where)
        if len(listed) != len(own):
            raise LmkitError(f"{where}: {len(listed)} documents but {len(own)} grades")
        asked = text_at({"query": query}, "query", where).strip()
        for document, grade in zip(listed, own, strict=True):
            if not (asked and document):
                inputs.counts["dropped for an empty side"] += 1
            elif grade:
                yield Labelled((asked, document), repr(as_number(grade, where)), where, where)
            else:
                inputs.counts["dropped for having no grade"] += 1


def _grades(cell: Any, where: str) -> list[str]:
    items = value if isinstance(value := list_in(cell), list) else [cell]
    texts = (text_at({"grade": item}, "grade", where).strip() for item in items)
    return [_WORDS.get(folded(text), text) for text in texts]
