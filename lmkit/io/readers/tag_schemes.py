"""The ways in which tags mark entities: IOB1, BIO, IOE, BIOES, BILOU, BMES and their spellings."""

import re
import unicodedata

_MARKS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_FORMS = (
    re.compile(r"(?P<mark>[BIMELSUWbimelsuw])[-_](?P<kind>.+)"),
    re.compile(r"(?P<kind>.+)[-_](?P<mark>[BIMELSUW])"),
    re.compile(r"(?P<mark>[BIMELSU])(?P<kind>)"),
)


def parts_of(tag: str) -> tuple[str, str]:
    """Its mark, as one of B, I, E, S and O, and its type. A bare type counts as inside."""
    if tag in ("O", "o") or tag.startswith("O-"):
        return "O", ""
    found = next(filter(None, (form.fullmatch(tag) for form in _FORMS)), None)
    return (_MARKS[found["mark"].upper()], found["kind"]) if found else ("I", tag)


def marks_entity(tag: str) -> bool:
    """Whether it has both a mark and a type, which a part of speech does not."""
    return parts_of(tag)[1] not in ("", tag)


def as_bio(tags: tuple[str, ...]) -> tuple[str, ...]:
    """IOB1 opens most entities with I-. With B- on every first word there is less to learn."""
    tags = tuple(unicodedata.normalize("NFC", tag) for tag in tags)
    return tuple(
        f"B{tag[1:]}" if tag.startswith("I-") and before[1:] != tag[1:] else tag
        for before, tag in zip(("O", *tags), tags, strict=False)
    )
