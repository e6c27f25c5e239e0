"""Reads questions whose answers are spans of a context: SQuAD's JSON, or a row for each."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import bare_name
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labels import normal_label
from lmkit.io.readers.records import Question
from lmkit.io.readers.tables import Table
from lmkit.io.readers.values import list_at, parse_literal, text_at, texts_at


def read_questions(inputs: Inputs) -> Iterator[Question]:
    seen: set[str] = set()
    subset = dataset_of(inputs.options.dataset).subset
    for path in inputs.files:
        for where, row in _rows(Table(path, inputs)):
            if subset and row.get("subset", subset) != subset:
                inputs.counts["dropped as part of another set"] += 1
                continue
            identifier = text_at(row, "id", where) if "id" in row else str(len(seen))
            # Training has no use for ids.
            if identifier in seen and inputs.answers != "needed":
                raise LmkitError(f"{where}: an earlier question has the id {identifier!r} too")
            seen.add(identifier)
            inputs.row = list(row), list(row.values())
            if inputs.answers == "ignored" and "contexts" in row and "context" not in row:
                if not (contexts := texts_at(row, "contexts", where)):
                    raise LmkitError(f"{where}: 'contexts' is empty")
                question = text_at(row, "question", where).strip()
                yield Question(identifier, question, "", None, contexts)
                continue
            context = text_at(row, "context", where)
            answers = None if inputs.answers == "ignored" else _answers(row, context, where, inputs)
            inputs.counts["questions"] += 1
            if answers == ():
                inputs.counts["of them unanswerable"] += 1
            yield Question(identifier, text_at(row, "question", where).strip(), context, answers)


def _rows(table: Table) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, row in table.rows():
        if not table.is_keyed:
            names = [bare_name(x).replace("answerstart", "answer_start") for x in table.header]
            cells = zip(names, row, strict=True)
            yield where, {x: parse_literal(cell) if x == "answers" else cell for x, cell in cells}
        elif "detected_answers" in row:
            yield where, _from_mrqa(row, where)
        elif "data" not in row:
            yield where, row
        else:
            for article in list_at(row, "data", table.name):
                for paragraph in list_at(article, "paragraphs", table.name):
                    context = text_at(paragraph, "context", table.name)
                    for entry in list_at(paragraph, "qas", table.name):
                        place = f"{table.name}, question {text_at(entry, 'id', table.name)}"
                        yield place, entry | {"context": context}


def _from_mrqa(row: dict[str, Any], where: str) -> dict[str, Any]:
    """An MRQA row in SQuAD's form. Only detected answers are in the context; ends are inclusive."""
    context = text_at(row, "context", where)
    answers = []
    for spans in list_at(row["detected_answers"], "char_spans", where):
        starts, ends = list_at(spans, "start", where), list_at(spans, "end", where)
        for start, end in zip(starts, ends, strict=False):
            answers.append({"text": context[start : end + 1], "answer_start": start})
    return row | {"id": text_at(row, "qid", where), "answers": answers}


def _answers(
    row: dict[str, Any], context: str, where: str, inputs: Inputs
) -> tuple[tuple[str, int], ...] | None:
    if isinstance(given := row.get("answers"), dict):
        # The hub's layout has a list for each field.
        texts = list_at(given, "text", where)
        starts = list_at(given, "answer_start", where) if "answer_start" in given else []
        pairs = zip_longest(texts, starts[: len(texts)])
        entries = [{"text": text, "answer_start": start} for text, start in pairs]
    elif "answers" in row:
        listed = list_at(row, "answers", where)
        entries = [each if isinstance(each, dict) else {"text": each} for each in listed]
    elif "answer" in row:
        entries = [{"text": row["answer"], "answer_start": row.get("answer_start")}]
    elif inputs.answers != "optional":
        raise LmkitError(f"{where}: there is neither 'answers' nor 'answer'")
    else:
        return None
    found = []
    for entry in [] if row.get("is_impossible") is True else entries:
        if not (text := text_at(entry, "text", where)).strip():
            continue
        stated = normal_label(str(entry.get("answer_start")))
        start = int(stated) if stated.isdecimal() else None
        if inputs.answers == "unplaced":
            start = 0
        elif start is not None and (there := context[start:][: len(text)]).lower() == text.lower():
            # TriviaQA's converter writes its answers in lower case.
            text = there
        else:
            start = _nearest(text, context, start or 0, where)
            inputs.counts["answers placed by their text"] += 1
        found.append((text, start))
    return tuple(found)


def _nearest(text: str, context: str, near: int, where: str) -> int:
    places = [context.rfind(text, 0, near + len(text)), context.find(text, near)]
    if max(places) < 0:
        raise LmkitError(f"{where}: the answer {text[:60]!r} is not in the context")
    return min((place for place in places if place >= 0), key=lambda place: abs(place - near))
