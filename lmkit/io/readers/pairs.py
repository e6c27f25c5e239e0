"""Reads sources with their targets: parallel files, tables, news stories and dialogues."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import regex

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import SOURCES, TARGETS, Names, folded
from lmkit.io.readers.datasets import dataset_name, dataset_of
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.lines import as_texts, line_of, name_of, read_lines, suffix_of
from lmkit.io.readers.records import Pair
from lmkit.io.readers.tables import ColumnRole, Table, table_or_lines
from lmkit.io.readers.values import list_at, texts_at

_LENGTH_RATIO, _LENGTH_SLACK = 2.5, 15
_WIDE = regex.compile(r"[\p{Han}\p{Hangul}]")
"""Each of these says about as much as three letters."""
_TURN_BREAK = " | "
_SENTENCE_ENDS = tuple(".!?…'\"`’”)")


def read_pairs(inputs: Inputs) -> Iterator[Pair]:
    options, seen = inputs.options, set[int]()
    real: list[Path | tuple[Path, Path]] = [*inputs.parallel, *inputs.files]
    for paths in [*real, *inputs.backtranslated]:
        rows: Iterable[Iterable[str]]
        if isinstance(paths, Path):
            rows = _dataset_pairs(paths, options) or _columns(paths, inputs)
        else:
            rows = _side_by_side(paths, options.encoding)
        made = paths in inputs.backtranslated
        for source, target in rows:
            pair = Pair(source.strip(), target.strip(), made)
            # A test set keeps its empty lines, so that outputs stay beside their references.
            if inputs.answers == "needed" and not (pair.source and pair.target):
                inputs.counts["dropped for an empty side"] += 1
            elif inputs.is_cleaned and (fault := _fault_of(pair, seen)):
                inputs.counts[f"dropped {fault}"] += 1
            else:
                inputs.counts["back-translated pairs" if made else "pairs"] += 1
                yield pair


def _fault_of(pair: Pair, seen: set[int]) -> str | None:
    """Why --clean drops a pair. `seen` gathers a hash of each that it keeps."""
    source, target = (" ".join(side.split()) for side in (pair.source, pair.target))
    if folded(source) == folded(target):
        return "as copied"
    shorter, longer = sorted(len(side) + 2 * len(_WIDE.findall(side)) for side in (source, target))
    if longer > _LENGTH_RATIO * shorter + _LENGTH_SLACK:
        return "for unequal lengths"
    if (key := hash((source, target))) in seen:
        return "as repeated"
    seen.add(key)
    return None


def read_side(inputs: Inputs, targets: bool, first: tuple[Names, ...] = ()) -> Iterator[str]:
    """Yield only the sources, or only the targets. By default each line of a file is one.

    `first` are columns to look for before the usual ones. A target is in the first of them.
    """
    options = inputs.options
    role = _roles(inputs)[targets]
    if targets:
        role = replace(role, usual=(*first, *role.usual, ("text",)))
    for path in inputs.files:
        if pairs := _dataset_pairs(path, options):
            yield from (pair[targets] for pair in pairs)
        elif isinstance(table := table_or_lines(path, inputs, role), Table):
            yield from (cells[0] if targets else _joined(cells) for _, (cells,) in table.read(role))
        else:
            yield from table


def read_starts(inputs: Inputs, column: str) -> Iterator[tuple[str, str]]:
    """Each source, with the text in the `column` that its output has to start with."""
    starts = ColumnRole("--prefix-column", column, (), may_be_absent=True)
    for path in inputs.files:
        for _, (cells, (start,)) in Table(path, inputs).read(_roles(inputs)[0], starts):
            yield _joined(cells), start


def _roles(inputs: Inputs) -> tuple[ColumnRole, ColumnRole]:
    options = inputs.options
    sides = [(name,) for name in dataset_of(options.dataset).languages]
    usual = (*filter(None, [inputs.trained_columns]), *sides[:1], *SOURCES)
    source = ColumnRole(
        "--source-column", options.source_column, usual, asks="texts", is_joined=True
    )
    return source, ColumnRole("--target-column", options.target_column, (*sides[1:], *TARGETS))


def _joined(cells: list[str]) -> str:
    return " ".join(filter(None, map(str.strip, cells))) if cells[1:] else cells[0]


def _columns(path: Path, inputs: Inputs) -> Iterator[tuple[str, str]]:
    for _, (source, (target,)) in Table(path, inputs).read(*_roles(inputs)):
        yield _joined(source), target


def _dataset_pairs(path: Path, options: ReadOptions) -> Iterator[tuple[str, str]] | None:
    if suffix_of(path) == ".story":
        return _story(path, options.encoding)
    if options.dataset and dataset_name(options.dataset) == "convai2":
        return (_personas if suffix_of(path) == ".json" else _dialogues)(path, options.encoding)
    return None


def _story(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """A CNN/DailyMail story: an article, then each highlight after a line that says @highlight."""
    lines = [line.strip() for line in read_lines(path, encoding) if line.strip()]
    first = lines.index("@highlight") if "@highlight" in lines else len(lines)
    # Highlights have no full stops, without which ROUGE could not find the sentences.
    marked = (line for line in lines[first:] if line != "@highlight")
    highlights = [line if line.endswith(_SENTENCE_ENDS) else f"{line}." for line in marked]
    yield " ".join(lines[:first]), " ".join(highlights)


def _dialogues(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """ConvAI2 in ParlAI's numbered lines. A reply's source is the persona and the history."""
    history: list[str] = []
    for count, line in enumerate(read_lines(path, encoding), 1):
        number, _, text = line.strip().partition(" ")
        if not number:
            continue
        if not number.isdecimal():
            raise LmkitError(f"{line_of(path, count)}: a ConvAI2 line starts with its number")
        if int(number) == 1:
            history = []
        said, tab, rest = text.partition("\t")
        history.append(said)
        if tab:
            reply = rest.partition("\t")[0]
            yield _TURN_BREAK.join(history), reply
            history.append(reply)


def _personas(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """ConvAI2 as the hub has it. A turn's true reply is the last of its candidates."""
    for where, row in Table(path, Inputs(ReadOptions(encoding))).rows():
        persona = [f"your persona: {line}" for line in texts_at(row, "personality", where)]
        for turn in list_at(row, "utterances", where):
            said = _TURN_BREAK.join([*persona, *texts_at(turn, "history", where)])
            yield said, "".join(texts_at(turn, "candidates", where)[-1:])


def _side_by_side(paths: tuple[Path, Path], encoding: str) -> Iterator[tuple[str, ...]]:
    """Zip the lines of parallel files. Files of unequal length are refused with each count."""
    rows = zip_longest(*(as_texts(read_lines(path, encoding), path) for path in paths))
    for count, row in enumerate(rows):
        # Blank lines at the end of one file are no lines of text.
        if None in row and any(map(str.strip, filter(None, row))):
            columns = zip(row, *rows, strict=True)
            counts = [count + sum(line is not None for line in column) for column in columns]
            sizes = [f"{name_of(path)} has {n:,}" for path, n in zip(paths, counts, strict=True)]
            raise LmkitError(f"the files must have equally many lines, but {' and '.join(sizes)}")
        if None not in row:
            yield row
