"""Reads multiple-choice questions: SWAG, Story Cloze, RACE, and the user's own tables."""

import re
from collections.abc import Iterator
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import ANSWERS, CONTEXTS, any_one_of, bare_name, folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labels import normal_label
from lmkit.io.readers.records import Choice
from lmkit.io.readers.tables import ColumnRole, Table
from lmkit.io.readers.values import list_at, text_at, texts_at

_LISTS = ("choices", "options", "endings")
_SCHEMA = ("sentence", "pronoun", "candidates")
_CHOICE = re.compile(
    r"(?:ending|choice|option|answer|(?:randomfifth)?sentencequiz)(\d+|[a-z])|([a-h])"
)


def read_choices(inputs: Inputs) -> Iterator[Choice]:
    for path in inputs.files:
        for record in choices_in(Table(path, inputs), inputs):
            inputs.counts["questions"] += 1
            yield record


def choices_in(table: Table, inputs: Inputs) -> Iterator[Choice]:
    if table.is_keyed and table.has("article", "questions", "options"):
        return _race(table, inputs)
    if table.is_keyed and table.has(*_SCHEMA):
        return _winograd(table, inputs)
    if table.is_keyed and any(name in table.header for name in _LISTS):
        return _listed(table, inputs)
    return _columns(table, inputs)


def is_multiple_choice(table: Table) -> bool:
    return any(map(table.has, _LISTS)) or table.has(*_SCHEMA) or len(_choice_columns(table)) > 1


def _choice_columns(table: Table) -> tuple[str, ...]:
    return tuple(name for name in table.header if _CHOICE.fullmatch(bare_name(name)))


def _choice(
    context: str,
    question: str,
    choices: tuple[str, ...],
    answer: str,
    where: str,
    inputs: Inputs,
    first: int = 0,
    may_be_text: bool = True,
) -> Choice:
    """Check and build a question. An answer is a number from `first`, a letter, or a choice."""
    choices = tuple(choice.strip() for choice in choices)
    if len(choices) < 2:
        raise LmkitError(f"{where}: a question needs at least two choices")
    number, answer = None, normal_label(answer)
    if inputs.answers == "needed" or (answer not in ("", "-1") and inputs.answers == "optional"):
        counted = [str(first + n) for n in range(len(choices))]
        spellings = (counted, ascii_uppercase[: len(choices)], choices)
        numbers = {folded(name): n for names in reversed(spellings) for n, name in enumerate(names)}
        if (number := numbers.get(folded(answer))) is None:
            raise LmkitError(
                f"{where}: the answer {answer!r} is none of the {len(choices)} choices, "
                f"which count from {first} or from A"
            )
        if may_be_text and not inputs.options.dataset and answer in choices:
            if choices[number] != answer and answer == answer.upper():
                raise LmkitError(
                    f"{where}: the answer {answer!r} is the text of one choice and the place of "
                    "another; give answers as letters, or as JSON numbers"
                )
            number = choices.index(answer)
    return Choice(context.strip(), question.strip(), choices, number)


def _race(table: Table, inputs: Inputs) -> Iterator[Choice]:
    for where, row in table.rows():
        questions, options = texts_at(row, "questions", where), list_at(row, "options", where)
        answers = texts_at(row, "answers", where) if "answers" in row else ("",) * len(questions)
        if not len(questions) == len(options) == len(answers):
            raise LmkitError(f"{where}: questions, options and answers differ in number")
        for question, choices, answer in zip(questions, options, answers, strict=True):
            listed = texts_at({"options": choices}, "options", where)
            article = text_at(row, "article", where)
            yield _choice(article, question, listed, answer, where, inputs, may_be_text=False)


def _winograd(table: Table, inputs: Inputs) -> Iterator[Choice]:
    """Winograd schemas: each candidate takes the place of the pronoun, where that first stands."""
    for where, row in table.rows():
        sentence, pronoun = (text_at(row, key, where).strip() for key in _SCHEMA[:2])
        if not (gap := re.search(rf"(?i)\b{re.escape(pronoun)}\b", sentence)):
            raise LmkitError(f"{where}: the sentence lacks its pronoun, {pronoun!r}")
        answer = text_at(row, "label", where) if "label" in row else ""
        candidates = texts_at(row, "candidates", where)
        choice = _choice(sentence[: gap.start()], "", candidates, answer, where, inputs)
        yield replace(choice, rest=sentence[gap.end() :])


def _listed(table: Table, inputs: Inputs) -> Iterator[Choice]:
    key = next(name for name in _LISTS if name in table.header)
    columns = table.locate_all(*_roles(inputs), others=(key,))

    def cell(row: Any, found: list[int], where: str) -> str:
        return " ".join(text_at(row, table.header[i], where) for i in found)

    for where, row in table.rows():
        context, question, answer = (cell(row, found, where) for found in columns)
        is_place = "article" in row or any(type(row[table.header[i]]) is int for i in columns[2])
        choices = texts_at(row, key, where)
        yield _choice(context, question, choices, answer, where, inputs, may_be_text=not is_place)


def _roles(inputs: Inputs) -> tuple[ColumnRole, ColumnRole, ColumnRole]:
    chosen, label = inputs.options.text_column[:1], inputs.options.label_column
    context = ColumnRole("--text-column", chosen, CONTEXTS, optional=not chosen, asks="texts")
    question = ColumnRole("", None, () if chosen else any_one_of("question"), optional=True)
    answer = ColumnRole("--label-column", label, ANSWERS, optional=inputs.answers != "needed")
    return context, question, answer


def _columns(table: Table, inputs: Inputs) -> Iterator[Choice]:
    names = inputs.options.text_column[1:] or _choice_columns(table)
    if table.header and len(names) < 2:
        raise LmkitError(
            f"{table.name}: cannot find the choices; give --text-column for the context, "
            "and again for each choice"
        )
    # Answers count as the columns do: from 0 for SWAG's ending0, from 1 for Story Cloze's Quiz1.
    first = 1 if names and re.search(r"\D1$", names[0].strip()) else 0
    # Each of SWAG's endings completes the same start of a sentence.
    stem = ColumnRole("", None, any_one_of("sent2"), optional=True)
    for where, cells in table.read(*_roles(inputs), stem, ColumnRole("--text-column", names, ())):
        context, question, answer, start = (" ".join(each) for each in cells[:4])
        choices = tuple(f"{start} {ending}" for ending in cells[4] if ending.strip())
        if any(not ending.strip() for ending in cells[4][: len(choices)]):
            raise LmkitError(f"{where}: only the last choices may be empty")
        yield _choice(context, question, choices, answer, where, inputs, first)
