"""Reads entities that are given as character offsets, as labelling tools export them."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import DOCUMENTS, TAGS, bare_name
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.records import Tagged
from lmkit.io.readers.tables import ColumnRole, Table
from lmkit.io.readers.tag_schemes import entities
from lmkit.io.readers.values import list_in, parse_literal, short_repr, text_at, texts_at
from lmkit.text.words import split_at_marks, word_offsets

_COLUMNS = ("entities", "spans", "ents", "label", "labels", "ner", "annotations")
_TEXTS = (*DOCUMENTS, ("data",), ("words",))
_FIELDS = (
    ("start", "startoffset", "startchar", "begin"),
    ("end", "endoffset", "endchar"),
    ("label", "labels", "type", "entitygroup", "entity", "tag"),
)


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    text: str | None
    """What the file says that it covers."""


def span_column(table: Table, inputs: Inputs) -> str | None:
    """The column of spans, unless the table has a tag for each word that is to be read instead."""
    chosen = inputs.options.label_column
    for name in [chosen] if chosen else _COLUMNS:
        for key in (table.header[n] for n in table.locate(ColumnRole("", name, (), True))):
            lists = [x for row in table.sample if isinstance(x := list_in(row.get(key)), list)]
            has_spans = any(isinstance(item, list | tuple | dict) for x in lists for item in x)
            if has_spans or (lists and not any(lists)):
                return key if chosen or not _tags_beside(table, key) else None
    return None


def _tags_beside(table: Table, key: str) -> bool:
    return any(table.has(name) for (name,) in TAGS if bare_name(name) != bare_name(key))


def read_spans(table: Table, inputs: Inputs, column: str) -> Iterator[Tagged]:
    role = ColumnRole("--text-column", inputs.options.text_column[:1], _TEXTS)
    (key,) = (table.header[n] for n in table.locate(role))
    for where, cells in table.rows():
        row = cells if table.is_keyed else dict(zip(table.header, cells, strict=True))
        text = _text(row, key, where)
        if inputs.answers == "ignored":
            yield Tagged(tuple(inputs.split_words(text)), None, text=text)
            continue
        is_untouched = isinstance(row[key], dict) and row.get(column) == []  # In Label Studio.
        if is_untouched or (spans := spans_in(row.get(column), where)) is None:
            inputs.counts["dropped for having no annotation"] += 1
            continue
        # `predict` writes the words, but counts in a text whose spacing it leaves out.
        has_spacing = bare_name(key) != "words" or not any(span.text for span in spans)
        if not (has_spacing or all(span.text for span in spans)):
            raise LmkitError(
                f"{where}: as the row has words and no text, each entity needs its text"
            )
        placed = _placed(spans, text, where, inputs.counts if has_spacing else Counter())
        yield as_tagged(text, list(placed), inputs.counts)


def _text(row: dict[str, Any], key: str, where: str) -> str:
    if isinstance(cell := row.get(key), dict):  # Label Studio's
        return text_at(cell, next(iter(cell)) if len(cell) == 1 else "text", where)
    if bare_name(key) == "words" and isinstance(words := list_in(cell), list):
        return " ".join(texts_at({key: words}, key, where))
    return text_at(row, key, where)


def spans_in(cell: Any, where: str) -> list[Span] | None:
    """None for a task of Label Studio's that was skipped."""
    items = parse_literal(cell) or []
    if not isinstance(items, list):
        raise LmkitError(f"{where}: {short_repr(cell)} is no list of entities")
    if items and all(isinstance(item, dict) and "result" in item for item in items):
        # Label Studio's full export has each annotator's results. The last one counts.
        if not (done := [item for item in items if not item.get("was_cancelled")]):
            return None
        items = [x["value"] for x in done[-1]["result"] if x.get("type", "labels") == "labels"]
    return [_span(item, where) for item in items]


def _span(item: Any, where: str) -> Span:
    values, text = list(item) if isinstance(item, list | tuple) else [], None
    if isinstance(item, dict):
        named = {bare_name(str(name)): value for name, value in item.items()}
        values = [next((named[x] for x in names if x in named), None) for names in _FIELDS]
        text = named["text"] if isinstance(named.get("text"), str) else None
    start, end, kind = values if len(values) == 3 else [None] * 3
    kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind
    are_offsets = all(re.fullmatch(r"\d{1,12}(\.0)?", str(x)) for x in (start, end))
    if not (are_offsets and isinstance(kind, str) and kind.strip()):
        raise LmkitError(
            f"{where}: an entity needs a start, an end and one label, and has {short_repr(item)}"
        )
    return Span(int(float(str(start))), int(float(str(end))), kind.strip(), text)


def _placed(spans: list[Span], text: str, where: str, counts: Counter[str]) -> Iterator[Span]:
    """A span's own text overrules its offsets, which a browser counts otherwise after an emoji.

    Such an error grows along a text, and leaves the spans in their order.
    """
    given = found = -1  # Where the previous span was said to start, and where it does.
    for span in sorted(spans, key=lambda each: each.start):
        expected, earliest = span.start + found - given, found + (span.start > given)
        given, letters = span.start, _unspaced(span.text or "")
        if letters and (given < earliest or _unspaced(text[span.start : span.end]) != letters):
            places = list(re.finditer(r"\s*".join(map(re.escape, letters)), text))
            if not places:
                raise LmkitError(f"{where}: the entity {span.text!r} is not in the text")
            best = min(places, key=lambda x: (x.start() < earliest, abs(x.start() - expected)))
            counts["entities moved to where their text is"] += 1
            span = span._replace(start=best.start(), end=best.end())
        elif span.end > len(text) or not text[span.start : span.end].strip():
            raise LmkitError(
                f"{where}: the entity from {span.start} to {span.end} is empty, or lies outside a "
                f"text of {len(text)} characters; offsets count characters from 0"
            )
        found = span.start
        yield span


def as_tagged(text: str, spans: list[Span], counts: Counter[str]) -> Tagged:
    """A span that cuts a word grows to the whole word. Of spans that overlap, the longest stays."""
    words = split_at_marks(text)
    starts, ends = np.array(word_offsets(words, text), int).reshape(-1, 2).T
    tags = ["O"] * len(words)
    for span in sorted({x._replace(text=None) for x in spans}, key=lambda x: (x.start - x.end, x)):
        first, after = ends.searchsorted(span.start, "right"), starts.searchsorted(span.end)
        if any(tag != "O" for tag in tags[first:after]):
            counts["entities dropped for overlapping a longer one"] += 1
            continue
        counts["entities"] += 1
        if starts[first] < span.start or ends[after - 1] > span.end:
            counts["entities widened to whole words"] += 1
        tags[first:after] = [f"B-{span.kind}", *[f"I-{span.kind}"] * (after - first - 1)]
    return Tagged(tuple(words), tuple(tags), text=text)


def require_agreement(row: dict[str, Any], record: Tagged, where: str) -> None:
    """`predict` writes both tags and entities, and a person may have corrected either."""
    listed = list_in(row.get("entities"))
    if not (isinstance(listed, list) and all(isinstance(x, dict) and "type" in x for x in listed)):
        return
    tagged = entities(record.tags or ())
    ours = Counter((kind, _unspaced("".join(record.words[a:b]))) for kind, a, b in tagged)
    if ours != Counter((x["type"], _unspaced(str(x.get("text", "")))) for x in listed):
        raise LmkitError(
            f"{where}: its tags and its entities disagree; name the column that was corrected, "
            "with --label-column tags or --label-column entities"
        )


def _unspaced(text: str) -> str:
    return "".join(text.split())
