"""Finds the documents and sentences of a pre-training corpus."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

import regex

from lmkit.progress import log
from lmkit.readers.inputs import Inputs
from lmkit.readers.lines import read_lines, suffix_of
from lmkit.readers.parquet import is_parquet
from lmkit.readers.rows import TABLE_SUFFIXES, is_json_object
from lmkit.readers.tables import ColumnRole, Table, any_one_of
from lmkit.tokenization.sentences import split_sentences

_Paragraphs = Iterator[str | None]
"""Paragraphs, with None wherever a document ends."""

_SNIFFED_LINES = 2000
_SNIFFED_CHARACTERS = 1 << 20
_WRAP_WIDTH = 100
_LONGEST_PARAGRAPH_LINES = 10_000
# Text with no full stops is stored in stretches that end before a space where there is one.
_LONGEST_SENTENCE = 100_000
_STRETCH = regex.compile(rf"(?s).{{1,{_LONGEST_SENTENCE}}}(?=\s|$)|.{{{_LONGEST_SENTENCE}}}")
_TITLE = regex.compile(r"\s*= [^=].* =\s*")
_TEXTS = any_one_of("text content document body article sentence")
_STOP = regex.compile(r"\p{STerm}")
_ENDS_IN_STOP = regex.compile(r"""(?r)[\p{STerm}…][\p{Pe}\p{Pf}"'\s]*""")


def read_corpus(inputs: Inputs) -> Iterator[tuple[str, bool]]:
    """Each sentence, and whether it opens a document.

    A sentence keeps the space or line break before it, which byte-level tokenizers encode.
    """
    layouts: Counter[str] = Counter()
    for path in inputs.files:
        lines = read_lines(path, inputs.options.encoding)
        head = [] if (is_table := is_parquet(path)) else _head(lines)
        layout: str = inputs.options.layout
        if is_table or (layout == "auto" and inputs.options.text_column):
            layout = "jsonl"
        elif layout == "auto":
            layout = sniff_layout(path, head, one_of_many=len(inputs.files) > 1)
        layouts[layout] += 1
        lines = chain(head, lines)
        paragraphs = _records(path, lines, inputs) if layout == "jsonl" else _READERS[layout](lines)
        opens, separator = True, ""
        for paragraph in paragraphs:
            if paragraph is None:
                opens, separator = True, ""
            elif paragraph := paragraph.strip():
                sentences = split_sentences(separator + paragraph)
                if len(paragraph) > _LONGEST_SENTENCE:
                    sentences = [part for each in sentences for part in _STRETCH.findall(each)]
                inputs.counts["documents"] += opens
                inputs.counts["sentences"] += len(sentences)
                for sentence in sentences:
                    yield sentence, opens
                    opens = False
                separator = " " if layout == "lines" else "\n"
    found = [
        f"{n} {'file' if n == 1 else 'files'} as --layout {name}" for name, n in layouts.items()
    ]
    log.info("%s: read %s", inputs, ", ".join(found))


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= _SNIFFED_LINES or size >= _SNIFFED_CHARACTERS:
            break
    return head


def sniff_layout(path: Path, head: list[str], one_of_many: bool) -> str:
    lines = [line.strip() for line in head]
    text = [line for line in lines if line]
    if not text:
        return "lines"
    if suffix_of(path) in TABLE_SUFFIXES or is_json_object(text[0]):
        return "jsonl"
    if any(_TITLE.fullmatch(line) for line in text[:3]):
        return "headings"
    if _is_wrapped(lines, text):
        return "wrapped"
    blocks = 1 + sum(
        not before and bool(line) for before, line in pairwise(lines[lines.index(text[0]) :])
    )
    whole_file = len(head) < _SNIFFED_LINES and sum(map(len, head)) < _SNIFFED_CHARACTERS
    sentences_a_line = sum(len(split_sentences(line)) for line in text) / len(text)
    if one_of_many and whole_file and (len(text) < 2 * blocks or sentences_a_line >= 1.2):
        return "files" if sentences_a_line < 12 else "documents"
    return "documents" if blocks == 1 and sentences_a_line >= 2 else "lines"


def _is_wrapped(lines: list[str], text: list[str]) -> bool:
    """Short lines that break in the middle of sentences."""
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


def _records(path: Path, lines: Iterable[str], inputs: Inputs) -> _Paragraphs:
    role = ColumnRole("--text-column", inputs.options.text_column, _TEXTS)
    for _, (cells,) in Table(path, inputs.options, lines).read(role):
        if not any(cell.strip() for cell in cells):
            inputs.counts["dropped as empty"] += 1
        yield from "\n".join(cells).split("\n")
        yield None


_READERS: dict[str, Callable[[Iterable[str]], _Paragraphs]] = {
    "lines": _blank_ends_document,
    "documents": _line_is_document,
    "headings": _title_opens_document,
    "wrapped": _unwrapped,
    "files": iter,
}
