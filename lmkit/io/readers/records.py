"""The records that readers yield. An answer is None where a file has none, as in test sets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Labelled:
    """One or more texts with a label or a value, for classification, regression or embedding."""

    texts: tuple[str, ...]
    label: str | None
    id: str
    where: str = ""
    """The file and line, for messages."""


@dataclass(frozen=True)
class Pair:
    """A source text and its target."""

    source: str
    target: str
    backtranslated: bool = False


@dataclass(frozen=True)
class Choice:
    """A multiple-choice question. `answer` is an index into `choices`."""

    context: str
    question: str
    choices: tuple[str, ...]
    answer: int | None
    rest: str = ""
    """What follows any choice, where the choices fill a gap in a sentence."""


@dataclass(frozen=True)
class Question:
    """An extractive question, whose answers are spans of its context."""

    id: str
    question: str
    context: str
    answers: tuple[tuple[str, int], ...] | None
    """Each one's text and first character. Empty if the context has no answer."""
    contexts: tuple[str, ...] = ()
    """Several passages to look in, in the place of `context`."""


@dataclass(frozen=True)
class Tagged:
    """A sentence's words, with a tag for each."""

    words: tuple[str, ...]
    tags: tuple[str, ...] | None
    opens_document: bool = False
    text: str | None = None
    """What the words were split from, if they were."""
