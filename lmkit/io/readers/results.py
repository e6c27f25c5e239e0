"""Reads what `score` compares: a system's outputs, or references, by the kind of metric."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

from lmkit.errors import LmkitError
from lmkit.io.readers.choices import choices_in, is_multiple_choice
from lmkit.io.readers.column_names import PREDICTED, WRITTEN
from lmkit.io.readers.conll import has_entity_columns, has_lines_of_tags
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.label_sets import read_label_sets
from lmkit.io.readers.labelled import as_number, label_role
from lmkit.io.readers.labels import one_label
from lmkit.io.readers.lines import STDIN, line_of, name_of
from lmkit.io.readers.pairs import read_side
from lmkit.io.readers.questions import read_questions
from lmkit.io.readers.records import Tagged
from lmkit.io.readers.retrieval import read_hits, read_judgements
from lmkit.io.readers.tables import ColumnRole, Table, table_or_lines
from lmkit.io.readers.tag_schemes import as_bio, entities
from lmkit.io.readers.tagged import SNIFFED_LINES, read_tagged
from lmkit.io.readers.values import text_at

_CSV_OF_RESULTS = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:id,)?(label(?=,score)|labels|value|choice|words(?=,tags)|answer(?=,score))[,\r\n]"
)
Row = dict[str, Any]
T = TypeVar("T")


class Tags(list[str]):
    """A sentence's tags, with its words if the file has any."""

    def __init__(self, record: Tagged) -> None:
        super().__init__(as_bio(record.tags or ()))
        self.words = () if record.words == record.tags else record.words

    def divide_at(self, ends: list[int]) -> None:
        """Divides its words further. `ends` count the characters of all the words together."""
        text, own = "".join(self.words), list(accumulate(map(len, self.words)))
        kinds = {n: (kind, a) for kind, a, b in entities(self) for n in range(a, b)}
        owners = [bisect_left(own, end) for end in ends]
        self.words = tuple(text[a:b] for a, b in pairwise([0, *ends]))
        inside = [kinds.get(owner) for owner in owners]
        self[:] = [
            f"{'I' if now == before else 'B'}-{now[0]}" if now else "O"
            for before, now in pairwise([None, *inside])
        ]


class Label(str):
    """A predicted label, with its probability if the file gives one."""

    confidence: float | None = None

    @classmethod
    def of(cls, text: str, confidence: float | None) -> "Label":
        (label := cls(text)).confidence = confidence
        return label


def read_results(
    name: str,
    kind: str,
    options: ReadOptions,
    gold: bool,
    rows: list[Row] | None = None,
    by_file: bool = False,
) -> Any:
    """Read outputs or references: a list in the file's order, or by id for answers and hits.

    Options that name columns or a data set describe the references alone. `rows` receives the
    whole row of each result. With `by_file`, each file in a folder is one text.
    """
    # lmkit's own JSON is never ambiguous.
    is_plain = options.input_format == "lines" and not (gold or first_field(name))
    own_options = ReadOptions(options.encoding, "lines" if is_plain else None)
    inputs = Inputs(
        options if gold else own_options,
        (name,),
        has_documents=by_file or (gold and kind == "label"),
    )

    def keeping_rows(items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if rows is not None:
                words = {"words": item.words} if isinstance(item, Tagged) else {}
                rows.append(dict(zip(*inputs.row or ((), ()), strict=False)) | words)
            yield item

    if kind == "text":
        first = () if gold else (*WRITTEN, ("text", "score"))
        return list(keeping_rows(read_side(inputs, targets=True, first=first)))
    if kind == "tags":
        return list(map(Tags, keeping_rows(read_tagged(inputs, needs_words=False))))
    if kind == "labels":
        return [labels for *_, labels in keeping_rows(read_label_sets(inputs, False, gold))]
    if kind == "hits":
        return (read_judgements if gold else read_hits)(inputs)
    if kind == "answer" and gold:
        return {
            each.id: [text for text, _ in each.answers or ()]
            for each in read_questions(replace(inputs, answers="unplaced"))
        }
    if kind == "answer":
        return dict(chain.from_iterable(_answers(Table(path, inputs)) for path in inputs.files))
    cells = chain.from_iterable(_cells(path, inputs, kind, gold) for path in inputs.files)
    dataset = dataset_of(options.dataset)
    labels: list[tuple[str, str]] = []
    for where, cell in keeping_rows(cells):
        label = dataset.own_label(one_label(cell, where, options.label_separator))
        labels.append((where, label if gold else Label.of(label, _confidence(inputs))))
    if gold and labels[1:] and {label for _, label in labels} == {"-1"}:
        raise LmkitError(f"{name} holds no labels, as -1 in every row stands for none")
    return [as_number(x, where) if kind == "value" and x else x for where, x in labels]


def _confidence(inputs: Inputs) -> float | None:
    """The highest probability in the row last read, in either form that `predict` writes."""
    row = dict(zip(*inputs.row or ((), ()), strict=False))
    scores = row.get("scores", [row.get("score")] if "label" in row else [])
    with suppress(TypeError, ValueError):
        best = max(map(float, scores.values() if isinstance(scores, dict) else scores))
        return best if 0 <= best <= 1 else None
    return None


def _start_of(name: str) -> bytes:
    if Path(name) == STDIN:
        return getattr(sys.stdin.buffer, "peek", bytes)(1)
    with suppress(OSError):
        if Path(name).is_file():
            with Path(name).open("rb") as file:
                return file.read(1 << 14)
    return b""


def first_field(name: str) -> str:
    """The first field after any id in a file that `predict` wrote. No input is consumed.

    Columns of entity tags count as `words`, which is a tagger's first field.
    """
    start = _start_of(name)
    if found := re.match(rb'\{(?:"id": "[^"]*", )?"(\w+)":', start) or _CSV_OF_RESULTS.match(start):
        return found[1].decode()
    lines = start.decode("utf-8-sig", "replace").replace("\r", "").split("\n")[:-1]
    if lines and re.fullmatch(r"\S+\s+Q0(\s+\S+){4}", lines[0]):
        return "hits"
    head = lines[:SNIFFED_LINES]
    return "words" if has_entity_columns(head) or has_lines_of_tags(head) else ""


def _answers(table: Table) -> Iterator[tuple[str, str]]:
    if table.has("id", "answer"):
        roles = (ColumnRole("", name, ()) for name in ("id", "answer"))
        yield from ((identifier, answer) for _, ((identifier,), (answer,)) in table.read(*roles))
        return
    for where, row in table.rows():
        if not table.is_keyed:
            raise LmkitError(f"{where}: expected JSON that gives an answer for each question id")
        yield from ((identifier, text_at(row, identifier, where)) for identifier in row)


def _cells(path: Path, inputs: Inputs, kind: str, gold: bool) -> Iterator[tuple[str, Any]]:
    if inputs.has_class_folders and (place := inputs.place_in_folder(path)):
        yield str(path), place.parts[0] if place.parts[1:] else ""
        return
    inputs.has_documents, role = False, label_role(inputs, optional=False)
    # One file may hold both the references and a system's outputs, as with --keep-column.
    usual = (*role.usual, *PREDICTED) if gold else (*PREDICTED, (kind,), *role.usual)
    role = replace(role, usual=usual, asks=None)
    table = table_or_lines(path, inputs, role)
    if not isinstance(table, Table):
        yield from ((line_of(path, number), line) for number, line in enumerate(table, 1))
    elif is_multiple_choice(table) and (gold or not table.has("choice")):
        yield from ((name_of(path), str(each.answer)) for each in choices_in(table, inputs))
    else:
        yield from ((where, cells[0]) for where, (cells,) in table.read(role))
