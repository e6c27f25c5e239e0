"""Aligns systems' outputs with their references, and refuses files that do not belong together."""

import re
from collections.abc import Iterable
from itertools import accumulate, chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import folded
from lmkit.io.readers.datasets import NO_CONSENSUS
from lmkit.io.readers.inputs import ReadOptions
from lmkit.io.readers.lines import name_of
from lmkit.io.readers.results import Label, Row, Tags, read_results
from lmkit.io.readers.tag_schemes import marks_entity
from lmkit.io.readers.values import short_repr
from lmkit.progress import log


class Aligned(NamedTuple):
    """The outputs of one or more systems, in the same order as their references."""

    systems: list[list[Any]]
    references: list[list[Any]]
    """Those for each output."""
    rows: list[tuple[int, Row, Row]]
    """If asked for: each output's number from 1, its row, and that of its first reference."""


def read_aligned(
    kind: str, sys: tuple[str, ...], ref: tuple[str, ...], reading: ReadOptions, with_rows: bool
) -> Aligned:
    if kind == "text" and all(Path(name).is_dir() for name in ref):
        return _with_folders(sys, ref, reading)
    own_rows: list[Row] = []
    gold_rows: list[Row] = []
    own_sink, gold_sink = (own_rows, gold_rows) if with_rows else (None, None)
    golds = [read_results(name, kind, reading, True, gold_sink) for name in ref]
    systems = [read_results(name, kind, reading, False, own_sink) for name in sys]
    if not golds[0]:
        raise LmkitError(f"{ref[0]} holds no references")
    if kind == "answer":
        answers: dict[str, list[str]] = {}
        for identifier, texts in chain.from_iterable(gold.items() for gold in golds):
            answers.setdefault(identifier, []).extend(texts)
        ordered = [_by_id(name, each, answers) for name, each in zip(sys, systems, strict=True)]
        return Aligned(ordered, list(answers.values()), [])
    if kind == "hits":
        judged: dict[str, dict[str, float]] = {}
        for query, grades in chain.from_iterable(gold.items() for gold in golds):
            judged.setdefault(query, {}).update(grades)
        found = [_by_id(name, each, judged) for name, each in zip(sys, systems, strict=True)]
        return Aligned(found, [[grades] for grades in judged.values()], [])
    return _in_order(kind, sys, ref, systems, golds, zip(own_rows, gold_rows, strict=False))


def _with_folders(sys: tuple[str, ...], ref: tuple[str, ...], reading: ReadOptions) -> Aligned:
    """An output that has an id, as that of a document does, goes with the file of that name."""

    def read(name: str, gold: bool, by_file: bool) -> tuple[list[Any], list[str]]:
        rows: list[Row] = []
        texts = read_results(name, "text", reading, gold, rows, by_file)
        return [row.get("id") for row in rows], texts

    by_file = reading == ReadOptions(reading.encoding)
    systems = [read(name, False, by_file) for name in sys]
    has_ids = by_file and all(isinstance(x, str) for ids, _ in systems for x in ids)
    sides = systems + [read(name, True, has_ids) for name in ref]
    texts = [own for _, own in sides]
    if has_ids and all(isinstance(x, str) for ids, _ in sides for x in ids):
        texts = [
            [own[place] for place in _places(sides[0][0], ids, sys[0], name)]
            for name, (ids, own) in zip((*sys, *ref), sides, strict=True)
        ]
    return _in_order("text", sys, ref, texts[: len(sys)], texts[len(sys) :], ())


def _places(wanted: list[str], ids: list[str], first: str, name: str) -> list[int]:
    """Names may differ after their first dot, as report.en.md and report.de.txt do."""
    if ids == wanted:
        return list(range(len(ids)))
    keys = [[re.sub(r"\.[^/]*$", "", x) for x in side] for side in (wanted, ids)]
    wanted, ids = keys if all(len(set(side)) == len(side) for side in keys) else (wanted, ids)
    if unmatched := set(wanted) ^ set(ids):
        has, lacks = (first, name) if min(unmatched) in wanted else (name, first)
        raise LmkitError(f"{has} has the document {min(unmatched)}, and {lacks} does not")
    return list(map({each: place for place, each in enumerate(ids)}.__getitem__, wanted))


def _in_order(
    kind: str,
    sys: tuple[str, ...],
    ref: tuple[str, ...],
    systems: list[list[Any]],
    golds: list[list[Any]],
    row_pairs: Iterable[tuple[Row, Row]],
) -> Aligned:
    # One file can be both, and be read in two ways.
    names = [*sys, *(f"{name} as --ref" if name in sys else name for name in ref)]
    files = dict(zip(names, [*systems, *golds], strict=True))
    trim_blank_ends(files)
    require_equal(files)
    log.info("read %s records of each file", f"{len(golds[0]):,}")
    references = [list(each) for each in zip(*golds, strict=True)]
    if kind == "tags":
        for number, sentence in enumerate(zip(*files.values(), strict=True), 1):
            _divide_alike(sentence)
            _require_same_sentence(dict(zip(files, sentence, strict=True)), number)
    rows = [(number, *pair) for number, pair in enumerate(islice(row_pairs, len(references)), 1)]
    aligned = Aligned(systems, references, rows)
    if kind == "labels":
        spelling: dict[str, str] = {}
        references = [_respelled(golds, spelling) for golds in references]
        return Aligned([_respelled(outputs, spelling) for outputs in systems], references, rows)
    if kind == "value":
        return _with_values_only(aligned, sys, ref[0])
    return _labelled_only(aligned, sys, ref[0]) if kind == "label" else aligned


def _divide_alike(sentences: tuple[Tags, ...]) -> None:
    """One text may be split into words in two ways, as when its entities came as offsets."""
    is_one_text = len({"".join(each.words) for each in sentences}) == 1
    has_entities = all(tag == "O" or marks_entity(tag) for each in sentences for tag in each)
    if is_one_text and has_entities and len({each.words for each in sentences}) > 1:
        ends = {end for each in sentences for end in accumulate(map(len, each.words))}
        for each in sentences:
            each.divide_at(sorted(ends))


def _require_same_sentence(files: dict[str, Tags], number: int) -> None:
    """Refuse different sentences. A system may respell words, but not every one with a letter."""
    require_equal(files, f"words in sentence {number}")
    texts = {name: each.words for name, each in files.items() if each.words}
    places = zip(*texts.values(), strict=True)
    agree = [len(set(map(folded, x))) == 1 for x in places if any(map(str.isalpha, "".join(x)))]
    if len(agree) > 1 and not any(agree):
        shown = " and ".join(f"{name} has {short_repr(' '.join(x))}" for name, x in texts.items())
        raise LmkitError(f"sentence {number} differs between the files: {shown}")


def trim_blank_ends(files: dict[str, list[Any]]) -> None:
    """Drop the blank lines after the last line on which any file has something."""

    def filled(rows: list[Any]) -> int:
        blank = takewhile(lambda x: isinstance(x, str) and not x.strip(), reversed(rows))
        return len(rows) - len(list(blank))

    end = max(map(filled, files.values())) or min(map(len, files.values()))
    for rows in files.values():
        del rows[end:]


def _with_values_only(aligned: Aligned, sys: tuple[str, ...], ref: str) -> Aligned:
    for name, outputs in zip(sys, aligned.systems, strict=True):
        if "" in outputs:
            raise LmkitError(f"{name}: record {outputs.index('') + 1} has no number")
    return _only(aligned, [n for n, golds in enumerate(aligned.references) if "" not in golds], ref)


def _only(aligned: Aligned, kept: list[int], ref: str) -> Aligned:
    if not kept:
        raise LmkitError(f"{ref} holds no labels")
    if left_out := len(aligned.references) - len(kept):
        log.warning("%d rows of %s have no label, and are not scored", left_out, ref)
    return Aligned(
        [[outputs[number] for number in kept] for outputs in aligned.systems],
        [aligned.references[number] for number in kept],
        [aligned.rows[number] for number in kept if aligned.rows],
    )


def _respelled(lists: list[list[str]], spelling: dict[str, str]) -> list[list[str]]:
    """Each label as it was first spelled. `spelling` collects those, by their folded form."""
    return [[spelling.setdefault(folded(x), x) for x in labels] for labels in lists]


def _labelled_only(aligned: Aligned, sys: tuple[str, ...], ref: str) -> Aligned:
    spelling: dict[str, str] = {}
    references = _respelled(aligned.references, spelling)
    labels = set(spelling.values())
    unlabelled = {"", NO_CONSENSUS} if "entailment" in labels else {""}
    kept = [number for number, golds in enumerate(references) if golds[0] not in unlabelled]
    systems = [
        [Label.of(spelling.get(folded(x), x), x.confidence) for x in each]
        for each in aligned.systems
    ]
    for name, outputs in zip(sys, systems, strict=True):
        if kept and len(set(outputs)) > 1 and not labels & set(outputs):
            raise LmkitError(
                f"{name} has labels such as {outputs[0]!r}, "
                f"but {ref} has {references[kept[0]][0]!r}"
            )
    return _only(Aligned(systems, references, aligned.rows), kept, ref)


def _by_id(name: str, outputs: dict[str, Any], answers: dict[str, Any]) -> list[Any]:
    if missing := len(answers.keys() - outputs.keys()):
        log.warning(
            "%s has no answer for %d of %d questions; those score 0", name, missing, len(answers)
        )
    if extra := len(outputs.keys() - answers.keys()):
        log.warning("%s answers %d questions that are not in the references", name, extra)
    return [outputs.get(identifier) for identifier in answers]


def require_equal(files: dict[str, Any], what: str = "records") -> None:
    if len({len(each) for each in files.values()}) > 1:
        sizes = " and ".join(
            f"{name_of(Path(name))} has {len(each):,}" for name, each in files.items()
        )
        raise LmkitError(f"the files must have equally many {what}, but {sizes}")
