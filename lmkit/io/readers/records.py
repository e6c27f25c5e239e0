"""What the readers give. An answer is None where a file has none, as in test sets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Labelled:
    texts: tuple[str, ...]
    label: str | None
    id: str
    where: str = ""
    """The file and line, for messages."""


@dataclass(frozen=True)
class Pair:
    source: str
    target: str
    backtranslated: bool = False


@dataclass(frozen=True)
class Choice:
    context: str
    question: str
    choices: tuple[str, ...]
    answer: int | None
    rest: str = ""
    """What follows any choice, where the choices fill a gap in a sentence."""


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    answers: tuple[tuple[str, int], ...] | None
    """Each one's text and first character. Empty if the context has no answer."""
    contexts: tuple[str, ...] = ()
    """Several passages to look in, in the place of `context`."""


@dataclass(frozen=True)
class Tagged:
    words: tuple[str, ...]
    tags: tuple[str, ...] | None
    opens_document: bool = False
    text: str | None = None
    """What the words were split from, if they were."""
