"""Checks on a guess at a table's columns. Where it may leave out one that matters, lmkit asks."""

import re
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import LABELS, bare_name

Sample = dict[str, list[Any]]
"""Each column's cells in a table's first rows."""

_PART_OF_INPUT = re.compile(
    r"(instruction|system(prompt)?|prompt|history|context|passage|question|query|premise"
    r"|hypothesis|aspect|(hard)?neg(ative)?)s?\d*|(text|sentence)(\d|b|pair)"
)
_ASIDES = re.compile(
    r"(note|remark|comment)s|note|attribution|licen[cs]e|meta(data)?|startphrase|.*parse"
    r"|(pub|post|created?|updated|publish(ed)?)?(date|at|time|datetime)|timestamp"
    r"|authors?|(user)?name|address|location|useragent"
)
_PLAINLY_LABELS = ("goldlabel", "label", "labels", "isduplicate")
_WORDS_OF_PROSE = 4


def _text(cell: Any) -> str:
    parts = cell if isinstance(cell, list) else [cell]
    return " ".join(each for each in parts if isinstance(each, str)).strip()


def _is_prose(cells: list[Any]) -> bool:
    texts = list(map(_text, cells))
    # Scripts with no spaces have no words to count.
    long = {
        x for x in texts if len(x.split()) >= _WORDS_OF_PROSE or (len(x) > 12 and x[0] >= "\u0e00")
    }
    return 2 * len(long) > len(texts)


def is_made_from(cells: list[Any], used: Sample) -> bool:
    """Whether a column repeats the `used` ones, such as a prompt and answer joined as one text."""
    rows = zip(cells, *used.values(), strict=True)
    return len(used) > 1 and all(_text(x) in _text(own) for own, *parts in rows for x in parts)


def require_whole_input(
    table: str, unused: Sample, read: list[str], flag: str, in_training: bool
) -> None:
    """Refuse to leave out a column that is named like a part of the input.

    In training that goes for any other column of sentences too.
    """
    for name, cells in unused.items():
        has_words = any(re.search(r"[^\W\d]", _text(cell)) for cell in cells)
        is_named = _PART_OF_INPUT.fullmatch(bare_name(name)) and has_words
        is_other_text = in_training and _is_prose(cells) and not _ASIDES.fullmatch(bare_name(name))
        if is_named or is_other_text:
            flags = " ".join(f"{flag} {each!r}" for each in read) or f"{flag} with each column"
            raise LmkitError(
                f"{table}: the column {name!r} would be left out, and may belong to the input. "
                f"To leave it out, pass {flags}; to read it, name it with {flag} too"
            )


def require_one_label_column(table: str, unused: Sample, read: list[str]) -> None:
    usual = {bare_name(name) for (name,) in LABELS}
    rivals = [name for name in unused if bare_name(name) in usual]
    if read and rivals and bare_name(read[0]) not in _PLAINLY_LABELS:
        raise LmkitError(
            f"{table}: the labels may be in {read[0]!r} or in {rivals[0]!r}; "
            "choose with --label-column"
        )


def advice_for_export(names: list[str]) -> str:
    """The end of an error message, if the columns are those of a known export that is no table."""
    if {"data", "annotations"} <= {*names}:
        return ". Label Studio's full JSON is not read; export as JSON-MIN, CSV or CoNLL"
    if "paragraphs" in names:
        return ". spaCy's JSON for training is not read; save a row for each text"
    return ""
