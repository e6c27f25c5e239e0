"""Reads words with their tags, from columns, from a table, or from a sentence on each line."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import TAGS, WORDS, any_one_of
from lmkit.io.readers.conll import has_lines_of_tags, is_header, is_in_columns, read_columns
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labels import report_labels
from lmkit.io.readers.lines import (
    TABLE_SUFFIXES,
    as_texts,
    first_nonblank,
    is_json_object,
    line_of,
    name_of,
    read_lines,
)
from lmkit.io.readers.records import Tagged
from lmkit.io.readers.rows import opens_json
from lmkit.io.readers.spans import read_spans, require_agreement, span_column
from lmkit.io.readers.tables import ColumnRole, Table
from lmkit.io.readers.values import list_in, text_at, texts_at

SNIFFED_LINES = 300
_QUOTED_CELLS = re.compile(r'"[^\t]*"(\t"[^\t]*")+|"#.*"')
_SENTENCE_IDS = any_one_of("sentence_id sent_id sentence#")
_WORDS_WITH_TAGS = re.compile(r"\S+\|(O|[BI]-\S+)( \S+\|(O|[BI]-\S+))*")
"""A sentence in the IOB files that spaCy converts."""
_WORDS_WITH_SLASHES = re.compile(r"\S+/[^\s/a-z]+( \S+/[^\s/a-z]+)+")


def read_tagged(inputs: Inputs, needs_words: bool = True) -> Iterator[Tagged]:
    seen = Counter[str]()
    for path in inputs.files:
        for number, record in enumerate(_records(path, inputs, needs_words)):
            inputs.counts["sentences"] += 1
            seen.update(record.tags or ())
            yield record if number else replace(record, opens_document=True)
    report_labels(seen, inputs, "tags")


def _records(path: Path, inputs: Inputs, needs_words: bool) -> Iterator[Tagged]:
    lines, inputs.row = read_lines(path, inputs.options.encoding), None
    inputs.document = None
    head = [] if inputs.has_rows_only(path) else list(islice(lines, SNIFFED_LINES))
    lines, first = chain(head, lines), first_nonblank(head)
    has_columns = inputs.answers != "ignored" or inputs.options.text_column
    is_raw = inputs.options.input_format == "lines" and not has_columns
    is_table = inputs.suffix(path) in TABLE_SUFFIXES and inputs.suffix(path) != ".tsv"
    is_json = is_json_object(first) or (len(first) > 1 and opens_json(first))
    looks_like_table = not is_raw and (is_json or _has_sentence_rows(head))
    if inputs.has_rows_only(path) or is_table or looks_like_table:
        return _rows(Table(path, inputs, lines), inputs)
    if not is_raw and _WORDS_WITH_TAGS.fullmatch(first.strip()):
        return _joined_by("|", path, lines)
    if inputs.answers != "ignored" and _WORDS_WITH_SLASHES.fullmatch(first.strip()):
        return _joined_by("/", path, lines)
    if inputs.answers != "ignored" and has_lines_of_tags(head):
        if needs_words:
            raise LmkitError(
                f"{name_of(path)} has tags and no words; see the forms in docs/data.md"
            )
        return (Tagged(tags, tags) for line in lines if (tags := tuple(line.split())))
    if first and all(_QUOTED_CELLS.fullmatch(line) for line in head if line.strip('\t" ')):
        head, lines = list(map(_unquoted, head)), chain(map(_unquoted, lines))
    if has_columns or (not is_raw and is_in_columns(head, path)):
        return read_columns(path, head, lines, inputs)
    place = inputs.place_in_folder(path)
    texts = [inputs.read_document(path, place)] if place else as_texts(lines, path)
    return (Tagged(tuple(inputs.split_words(x)), None, text=x) for x in texts)


def _unquoted(line: str) -> str:
    return "\t".join(cell[1:-1].replace('""', '"') for cell in line.split("\t"))


def _has_sentence_rows(head: list[str]) -> bool:
    """Whether this is a TSV with a header and a whole sentence in each row, and not a word."""
    if not (head and "\t" in head[0] and is_header(head[0].replace("text", "words"))):
        return False
    return any(len(line.rpartition("\t")[2].split()) > 1 for line in head[1:])


def _joined_by(mark: str, path: Path, lines: Iterable[str]) -> Iterator[Tagged]:
    for number, line in enumerate(lines, 1):
        if not all(mark in item for item in line.split()):
            raise LmkitError(
                f"{line_of(path, number)}: each word needs a tag, as in Ada{mark}B-PER"
            )
        # spaCy puts a part of speech between the bars, and a word may have a slash of its own.
        if parts := [x.split("|") if mark == "|" else x.rsplit("/", 1) for x in line.split()]:
            yield Tagged(tuple(x[0] or mark for x in parts), tuple(x[-1] for x in parts))


def _rows(table: Table, inputs: Inputs) -> Iterator[Tagged]:
    if not table.header:
        return
    if column := span_column(table, inputs):
        yield from read_spans(table, inputs, column)
        return
    options, is_tagged = inputs.options, inputs.answers != "ignored"
    words = ColumnRole("--text-column", options.text_column[:1], WORDS + any_one_of("word token"))
    usual = (*TAGS, *any_one_of("tag label ner spans ents entities"))
    tags = ColumnRole("--label-column", options.label_column, usual, inputs.answers != "needed")
    ids = ColumnRole("", None, _SENTENCE_IDS, optional=True)
    (word_key,), tag_keys, id_keys = (
        [table.header[i] for i in table.locate(role)] for role in (words, tags, ids)
    )
    named = {str(n): tag for n, tag in enumerate(dataset_of(options.dataset).numbered_tags)}
    is_pretokenized = any(table.has(*x) for x in TAGS) or (tag_keys and is_tagged)
    split = str.split if is_pretokenized else inputs.split_words

    def parts() -> Iterator[tuple[str, Tagged]]:
        identifier = ""
        for where, cells in table.rows():
            row = cells if table.is_keyed else dict(zip(table.header, cells, strict=True))
            found = None
            if tag_keys and is_tagged:
                found = tuple(named.get(x, x) for x in _items(row, tag_keys[0], where, str.split))
            listed = _items(row, word_key, where, split)
            if found is not None and len(found) != len(listed):
                raise LmkitError(f"{where}: {len(listed)} words but {len(found)} tags")
            is_split = isinstance(list_in(row[word_key]), list)
            text = None if is_split else text_at(row, word_key, where)
            # A row with one word and no id belongs to the sentence above it.
            is_part = id_keys and len(listed) == 1 and not is_split
            identifier = (text_at(row, id_keys[0], where) or identifier) if is_part else where
            record = Tagged(listed, found, text=text)
            if found is not None and not options.label_column:
                require_agreement(row, record, where)
            yield identifier, record

    if id_keys:
        yield from (_sentence([x for _, x in run]) for _, run in groupby(parts(), lambda x: x[0]))
        return
    count = longest = 0
    for _, record in parts():
        count, longest = count + 1, max(longest, len(record.words) + (record.text is None))
        yield record
    if is_tagged and count > 1 and longest == 1:
        raise LmkitError(
            f"{table.name} has one word in each row, and nothing that shows its sentences; "
            "add a column sentence_id"
        )


def _sentence(parts: list[Tagged]) -> Tagged:
    if len(parts) == 1:
        return parts[0]
    tags = parts[0].tags and tuple(chain(*(part.tags or () for part in parts)))
    return Tagged(tuple(chain(*(part.words for part in parts))), tags)


def _items(
    row: dict[str, Any], key: str, where: str, split: Callable[[str], list[str]]
) -> tuple[str, ...]:
    if not isinstance(items := list_in(row.get(key)), list):
        return tuple(split(text_at(row, key, where)))
    if any(isinstance(item, list | tuple | dict) for item in items):
        raise LmkitError(
            f"{where}: {key!r} holds spans or objects, where words or tags were expected; "
            "name a column of entities with --label-column"
        )
    return texts_at({key: items}, key, where)
