"""Parses entity tags in IOB1, BIO, IOE, BIOES, BILOU, BMES and their other spellings."""

import re
import unicodedata
from collections.abc import Sequence

_MARKS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_FORMS = (
    re.compile(r"(?P<mark>[BIMELSUWbimelsuw])[-_](?P<kind>.+)"),
    re.compile(r"(?P<kind>.+)[-_](?P<mark>[BIMELSUW])"),
    re.compile(r"(?P<mark>[BIMELSU])(?P<kind>)"),
)


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's mark, as one of B, I, E, S and O, and its type. A bare type counts as inside."""
    if tag in ("O", "o") or tag.startswith("O-"):
        return "O", ""
    found = next(filter(None, (form.fullmatch(tag) for form in _FORMS)), None)
    return (_MARKS[found["mark"].upper()], found["kind"]) if found else ("I", tag)


def marks_entity(tag: str) -> bool:
    """Whether a tag has both a mark and a type, which a part of speech does not."""
    return split_tag(tag)[1] not in ("", tag)


def as_bio(tags: tuple[str, ...]) -> tuple[str, ...]:
    """Convert IOB1 to BIO. With B- on every entity's first word there is less to learn."""
    tags = tuple(unicodedata.normalize("NFC", tag) for tag in tags)
    return tuple(
        f"B{tag[1:]}" if tag.startswith("I-") and before[1:] != tag[1:] else tag
        for before, tag in zip(("O", *tags), tags, strict=False)
    )


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, start and end, by conlleval's rules."""
    found, open_type, start = set(), None, 0
    for place, tag in enumerate([*tags, "O"]):
        mark, kind = split_tag(tag)
        if open_type is not None and not (mark in "IE" and kind == open_type):
            found.add((open_type, start, place))
            open_type = None
        if mark != "O" and open_type is None:
            open_type, start = kind, place
        if mark in "ES":
            found.add((kind, start, place + 1))
            open_type = None
    return found
