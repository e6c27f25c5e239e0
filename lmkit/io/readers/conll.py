"""Reads a word on each line, with its tags in columns: CoNLL, CoNLL-U and their relatives."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import line_of, name_of, suffix_of
from lmkit.io.readers.records import Tagged
from lmkit.io.readers.tag_schemes import marks_entity, split_tag
from lmkit.progress import log

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DOCUMENT = "-DOCSTART-"
_PART_OF_SPEECH = re.compile(r"[A-Z$]{2,5}|\W+")
_WORD_NAME = re.compile(r"(?i)words?|tokens?")
_TAG_NAME = re.compile(r"(?i)(ner_?)?tags?|labels?|ner")
_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}


def _cells(line: str) -> list[str]:
    """Split a line at tabs or ASCII spaces only: a word may be, or hold, a no-break space."""
    line = line.strip(" \t")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)


def is_header(line: str) -> bool:
    cells = _cells(line)
    return any(map(_WORD_NAME.fullmatch, cells[:-1])) and any(map(_TAG_NAME.fullmatch, cells[1:]))


@dataclass(frozen=True)
class _Sample:
    """What a file's first lines show of its columns."""

    names: list[str]
    sentences: list[list[list[str]]]

    @classmethod
    def of(cls, head: list[str]) -> "_Sample":
        is_named = bool(head) and is_header(head[0]) and not _is_tag(_cells(head[0])[-1])
        lines = (x for x in head[is_named:] if not x.startswith(("#", _DOCUMENT)))
        blocks = groupby(lines, key=lambda line: bool(line.strip(" \t")))
        sentences = [list(map(_cells, block)) for is_filled, block in blocks if is_filled]
        return cls(_cells(head[0].lower()) if is_named else [], sentences)

    @property
    def rows(self) -> list[list[str]]:
        return list(chain(*self.sentences))

    @property
    def is_conllu(self) -> bool:
        return any(len(row) == len(_CONLLU) and row[0][0].isdigit() for row in self.rows[:1])

    @property
    def is_numbered(self) -> bool:
        """Whether each row starts with its word's place in the sentence, or in the file."""
        for rows in self.sentences:
            if not all(len(row) > 1 and row[0].isdecimal() and len(row[0]) < 10 for row in rows):
                return False
            if len({int(row[0]) - place for place, row in enumerate(rows)}) > 1:
                return False
        return len(self.rows) > 1

    @property
    def has_tags_first(self) -> bool:
        """Whether tags stand before their words, as in MIT's corpora of queries."""
        return set(map(len, self.rows)) == {2} and self.entity_columns() == [0]

    def entity_columns(self) -> list[int]:
        """The columns that mark entities. CoNLL's syntactic chunks do not count."""
        return [
            place
            for place, tags in enumerate(zip(*self.rows, strict=False))
            if all(map(_is_tag, tags)) and {split_tag(x)[1] for x in tags} - {"", *_CHUNKS}
        ]


def _is_tag(cell: str) -> bool:
    return cell == "O" or marks_entity(cell)


def has_entity_columns(head: list[str]) -> bool:
    sample = _Sample.of(head)
    return len(set(map(len, sample.rows))) == 1 and bool(sample.entity_columns())


def has_lines_of_tags(head: list[str]) -> bool:
    """Whether each line has a sentence's tags, and no words."""
    sample = _Sample.of(head)
    cells = list(chain(*sample.rows))
    return len(sample.sentences) == 1 and len(cells) > len(sample.rows) and all(map(_is_tag, cells))


def is_in_columns(head: list[str], path: Path) -> bool:
    """Whether a file with no tags to read has a word on each line, and not a sentence."""
    sample = _Sample.of(head)
    if sample.is_conllu or suffix_of(path) in (".conll", ".iob", ".iob2", ".bio", ".bmes"):
        return True
    if len(set(map(len, rows := sample.rows))) != 1:
        return False
    if len(rows[0]) == 1 or sample.has_tags_first:
        return len(rows) > 1
    # A sentence may end in capitals too, so those count only where the layout agrees.
    is_laid_out = "\t" in head[0] or (
        len(rows[0]) <= 4 and "" in head and len(rows) > 2 * head.count("")
    )
    are_words = (
        sample.is_numbered and not any(" " in row[1] for row in rows) and "\t" in "".join(head)
    )
    return are_words or all(
        _is_tag(row[-1]) or (is_laid_out and _PART_OF_SPEECH.fullmatch(row[-1])) for row in rows
    )


def _word_column(sample: _Sample) -> int:
    if named := [place for place, name in enumerate(sample.names) if _WORD_NAME.fullmatch(name)]:
        return named[0]
    return int(sample.is_conllu or sample.is_numbered or sample.has_tags_first)


def _tag_column(sample: _Sample, path: Path) -> int:
    if sample.is_conllu:
        return _CONLLU.index("upos")
    if named := [place for place, name in enumerate(sample.names) if _TAG_NAME.fullmatch(name)]:
        return named[-1]
    if not (marked := [x for x in sample.entity_columns() if x != _word_column(sample)]):
        return -1
    # GermEval's later column has the entities within entities.
    if sample.is_numbered or sample.has_tags_first:
        return marked[0]
    if all(_is_tag(row[-1]) for row in sample.rows) and marked[-1] + 1 == len(sample.rows[0]):
        return -1
    raise LmkitError(
        f"{name_of(path)}: column {marked[0] + 1} marks entities, and the last does not; "
        "choose the tags' column with --label-column"
    )


def _chosen(flag: str, name: str | None, sample: _Sample) -> int | None:
    names = _CONLLU if sample.is_conllu else sample.names
    if name and name.lower() in names:
        return names.index(name.lower())
    if name and not (name.isdecimal() and int(name) > 0):
        known = f"are {', '.join(names)}" if names else "have no names"
        raise LmkitError(f"{flag} {name}: this file's columns {known}; give a position")
    return int(name) - 1 if name else None


def read_columns(
    path: Path, head: list[str], lines: Iterable[str], inputs: Inputs
) -> Iterator[Tagged]:
    """Yield the sentences of a CoNLL file. `head` repeats the first of the `lines`."""
    sample, options, has_answers = _Sample.of(head), inputs.options, inputs.answers != "ignored"
    if head and head[0].startswith("#FORMAT=WebAnno"):
        raise LmkitError(f"{name_of(path)} is WebAnno's TSV; export it as CoNLL 2002 or 2003")
    if (word := _chosen("--text-column", "".join(options.text_column[:1]), sample)) is None:
        word = _word_column(sample)
    if (tag := _chosen("--label-column", options.label_column, sample)) is None:
        tag = _tag_column(sample, path) if has_answers else -1
    conllu, is_numbered = sample.is_conllu, sample.is_conllu or sample.is_numbered
    width = len(sample.rows[0]) if sample.rows else 0
    tags_from = f", and tags from column {tag % width + 1}" if has_answers and width > 1 else ""
    log.info("%s: reading words from column %d%s", name_of(path), word + 1, tags_from)
    needed = word + 1
    if inputs.answers == "needed":
        needed = max(needed, 2, word + 2 if tag < 0 else tag + 1)
    rows: list[list[str]] = []
    opens = False
    for number, line in enumerate(chain(lines, [""]), 1):
        if number == 1 and sample.names:
            log.info("%s: skipping the header %r", name_of(path), line)
            continue
        cells, is_blank = _cells(line), not line.strip(" \t")
        # A word may start with # too, but then its line is like the others.
        is_unlike = " = " in line or (width > 0 and len(cells) != width) or " " in cells[0]
        is_comment = line.startswith("#") and (is_numbered or (not rows and is_unlike))
        starts_document = cells[0] == _DOCUMENT or (is_comment and "newdoc" in line)
        if rows and (starts_document or is_blank):
            has_tags = has_answers and width > (tag if tag >= 0 else word + 1)
            tags = tuple(row[tag] for row in rows) if has_tags else None
            yield Tagged(tuple(row[word] for row in rows), tags, opens)
            rows, opens = [], False
        opens |= starts_document
        # CoNLL-U's ranges and empty nodes, such as 3-4 and 5.1, are not words.
        if starts_document or is_comment or is_blank or (conllu and not cells[0].isdecimal()):
            continue
        width = width or len(cells)
        if len(cells) != width or width < needed:
            problem = f"{len(cells)} columns, where {max(width, needed)} are expected"
            raise LmkitError(f"{line_of(path, number)}: {problem}")
        rows.append(cells)
