"""Finds the documents and sentences of a pre-training corpus."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise, repeat
from pathlib import Path

import regex

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import DOCUMENTS
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import (
    MAX_LINE,
    TABLE_SUFFIXES,
    first_nonblank,
    is_json_object,
    name_of,
    read_lines,
    suffix_of,
)
from lmkit.io.readers.parquet import is_parquet
from lmkit.io.readers.tables import ColumnRole, Table
from lmkit.progress import log
from lmkit.text.sentences import split_sentences

_Paragraphs = Iterator[str | None]
"""Paragraphs, with None wherever a document ends."""

_SNIFFED_LINES = 2000
_SNIFFED_CHARACTERS = 1 << 20
_WRAP_WIDTH = 100
_LONGEST_PARAGRAPH_LINES = 10_000
# Text with no full stops is stored in stretches that end before a space where there is one.
_LONGEST_SENTENCE = 100_000
_STRETCH = re.compile(rf"(?s).{{1,{_LONGEST_SENTENCE}}}(?=\s|$)|.{{{_LONGEST_SENTENCE}}}")
_TITLE = regex.compile(r"\s*= [^=].* =\s*")
_MARKUP = regex.compile(r"(?i)\s*(<(\?xml|!doctype|!--|html|mediawiki|doc\s+id=)|\{\\rtf)")
# Not </s>, which some corpora have after each sentence.
_CLOSING_TAG = regex.compile(r"</(?!s>)\w{1,30}>")
_STOP = regex.compile(r"\p{STerm}")
_ENDS_IN_STOP = regex.compile(r"""(?r)[\p{STerm}…][\p{Pe}\p{Pf}"'\s]*""")


def read_corpus(inputs: Inputs, files: list[Path] | None = None) -> Iterator[tuple[str, bool]]:
    """Yield each paragraph, and whether it opens a document. `files` are some of the inputs'.

    A paragraph keeps the space or line break before it, which byte-level tokenizers encode.
    """
    for path in files or inputs.files:
        layout, lines = _layout_and_lines(path, inputs)
        inputs.layouts["a table of documents" if layout == "jsonl" else f"--layout {layout}"] += 1
        paragraphs = _row_documents(lines, inputs) if layout == "jsonl" else _READERS[layout](lines)
        opens, separator = True, " " if layout == "lines" else "\n"
        for paragraph in paragraphs:
            if paragraph is None:
                opens = True
            elif paragraph := paragraph.strip():
                inputs.counts["documents"] += opens
                yield paragraph if opens else separator + paragraph, opens
                opens = False


def sentences_in(paragraphs: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, bool]]:
    for paragraph, opens in paragraphs:
        sentences = split_sentences(paragraph)
        if len(paragraph) - (not opens) > _LONGEST_SENTENCE:
            sentences = [part for each in sentences for part in _STRETCH.findall(each)]
        yield from zip(sentences, chain([opens], repeat(False)), strict=False)


def _layout_and_lines(path: Path, inputs: Inputs) -> tuple[str, Iterator[str]]:
    """A file's --layout, given or guessed, and its lines. A table's lines are its rows."""
    options, lines = inputs.options, read_lines(path, inputs.options.encoding)
    head = [] if inputs.has_rows_only(path) else _head(lines)
    lines = chain(head, lines)
    is_guessed = options.layout == "auto"
    looks_like_table = inputs.suffix(path) in TABLE_SUFFIXES or is_json_object(first_nonblank(head))
    is_table = (is_guessed and looks_like_table and options.input_format != "lines") or (
        options.layout == "jsonl" or options.text_column or inputs.has_rows_only(path)
    )
    if not is_table:
        if is_guessed and _is_markup(path, [line for line in head if line.strip()]):
            raise LmkitError(
                f"{name_of(path)} is XML, HTML or RTF, whose markup a model would learn. Extract "
                "its text first, as `wikiextractor --json` does for Wikipedia, or pass a --layout"
            )
        return sniff_layout(head, len(inputs.files) > 1) if is_guessed else options.layout, lines
    table = Table(path, inputs, lines, MAX_LINE)
    role = ColumnRole("--text-column", options.text_column, DOCUMENTS)
    rows = ("\n".join(cells).removesuffix("\n") for _, (cells,) in table.read(role))
    head = _head(rows)
    layout = options.layout if not is_guessed else _layout_of_rows(head, path, len(table.header))
    if is_guessed and layout != "jsonl":
        log.warning("%s: its rows are taken for lines; --layout jsonl makes each a document", path)
    return layout, chain(head, rows)


def _is_markup(path: Path, text: list[str]) -> bool:
    is_tagged = 2 * sum(bool(_CLOSING_TAG.search(line)) for line in text) > len(text)
    is_named = suffix_of(path) in (".xml", ".html", ".htm", ".rtf")
    return is_named or is_tagged or any(map(_MARKUP.match, text[:1]))


def _layout_of_rows(head: list[str], path: Path, columns: int) -> str:
    """Guess a table's layout. The hub stores WikiText and BookCorpus with a line in each row."""
    text = [row for row in head if row.strip()]
    if not text or columns > 1 or any("\n" in row for row in text):
        return "jsonl"
    if any(map(_TITLE.fullmatch, text)):
        return "headings"
    are_ended = 2 * sum(bool(_ENDS_IN_STOP.match(row)) for row in text) > len(text)
    return "lines" if is_parquet(path) and are_ended and _sentences_a_line(text) < 1.2 else "jsonl"


def _sentences_a_line(text: list[str]) -> float:
    return sum(len(split_sentences(line)) for line in text) / len(text)


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= _SNIFFED_LINES or size >= _SNIFFED_CHARACTERS:
            break
    return head


def sniff_layout(head: list[str], one_of_many: bool) -> str:
    lines = [line.strip() for line in head]
    text = [line for line in lines if line]
    if not text:
        return "lines"
    if any(_TITLE.fullmatch(line) for line in text[:3]):
        return "headings"
    if _is_wrapped(lines, text):
        return "wrapped"
    blocks = 1 + sum(
        not before and bool(line) for before, line in pairwise(lines[lines.index(text[0]) :])
    )
    whole_file = len(head) < _SNIFFED_LINES and sum(map(len, head)) < _SNIFFED_CHARACTERS
    sentences_a_line = _sentences_a_line(text)
    if one_of_many and whole_file and (len(text) < 2 * blocks or sentences_a_line >= 1.2):
        return "files" if sentences_a_line < 12 else "documents"
    return "documents" if blocks == 1 and sentences_a_line >= 2 else "lines"


def _is_wrapped(lines: list[str], text: list[str]) -> bool:
    """Whether the text is hard-wrapped: short lines that break in the middle of sentences."""
    continued = [line for line, following in pairwise(lines) if line and following]
    broken = sum(not _ENDS_IN_STOP.match(line) for line in continued)
    return (
        broken > 0.5 * len(continued)
        and sum(len(line) > _WRAP_WIDTH for line in text) <= 0.02 * len(text)
        and sum(bool(_STOP.search(line)) for line in text) >= 0.1 * len(text)
    )


def _blank_ends_document(lines: Iterable[str]) -> _Paragraphs:
    return (line if line.strip() else None for line in lines)


def _line_is_document(lines: Iterable[str]) -> _Paragraphs:
    return chain.from_iterable((line, None) for line in lines)


def _title_opens_document(lines: Iterable[str]) -> _Paragraphs:
    after_blank = True
    for line, following in pairwise(chain(lines, [""])):
        # WikiText has formulas that look like titles, but no blank lines around them.
        if _TITLE.fullmatch(line) and (after_blank or not following.strip()):
            yield None
        yield line
        after_blank = not line.strip()


def _unwrapped(lines: Iterable[str]) -> _Paragraphs:
    paragraph: list[str] = []
    for line in chain(lines, [""]):
        if line := line.strip():
            paragraph.append(line)
        if not line or len(paragraph) >= _LONGEST_PARAGRAPH_LINES:
            yield " ".join(paragraph)
            paragraph = []


def _row_documents(rows: Iterable[str], inputs: Inputs) -> _Paragraphs:
    paragraphs = _READERS["wrapped" if dataset_of(inputs.options.dataset).wrapped else "files"]
    for row in rows:
        if not row.strip():
            inputs.counts["dropped as empty"] += 1
        yield from paragraphs(row.split("\n"))
        yield None


_READERS: dict[str, Callable[[Iterable[str]], _Paragraphs]] = {
    "lines": _blank_ends_document,
    "documents": _line_is_document,
    "headings": _title_opens_document,
    "wrapped": _unwrapped,
    "files": iter,
}
