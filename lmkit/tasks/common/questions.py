"""How questions, their contexts and their answers are stored."""

import json
from typing import Any

import numpy as np

from lmkit.data.store import Columns, Ragged, token_dtype
from lmkit.io.readers.questions import read_questions
from lmkit.io.readers.records import Question
from lmkit.tasks.schema import Schema, token_column
from lmkit.tokenization.tokenizer import Tokenizer

_NONE = -1


class QuestionSchema(Schema):
    read_options = ("dataset",)
    token_columns = ("question", "context")
    read = staticmethod(read_questions)

    def row_of(self, parts: list[Any]) -> dict[str, Any] | None:
        if len(parts) != 2:
            return None
        return {
            "question": parts[0],
            "contexts" if isinstance(parts[1], list | tuple) else "context": parts[1],
        }

    def texts(self, record: Question) -> tuple[str, ...]:
        return record.question, *(record.contexts or [record.context])

    def shared_texts(self, record: Question) -> tuple[str, ...]:
        return (record.context,)

    def characters_read(self, records: list[Question]) -> int:
        repeats = sum(len(each.question) * len(each.contexts[1:]) for each in records)
        return super().characters_read(records) + repeats

    def encode(self, records: list[Question], tokenizer: Tokenizer) -> Columns:
        distinct = list(dict.fromkeys(record.context for record in records))
        encoded = dict(zip(distinct, tokenizer.encode_with_offsets(distinct), strict=True))
        ids, offsets = zip(*(encoded[record.context] for record in records), strict=True)
        first, last = np.array(
            [_answer_tokens(*each) for each in zip(records, offsets, strict=True)], "<i4"
        ).T
        return {
            "question": token_column([record.question for record in records], tokenizer),
            "context": Ragged.of(list(ids), token_dtype(tokenizer)),
            "offsets": Ragged.of([each.ravel() for each in offsets], "<u4"),
            "passage": Ragged.of_texts([record.context for record in records]),
            "id": Ragged.of_texts([record.id for record in records]),
            "answers": Ragged.of_texts(
                [json.dumps([text for text, _ in record.answers or ()]) for record in records]
            ),
            "first": first,
            "last": last,
        }


def _answer_tokens(record: Question, offsets: np.ndarray) -> tuple[int, int]:
    """The first and last token that overlap the first answer."""
    if not record.answers:
        return _NONE, _NONE
    text, start = record.answers[0]
    start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    inside = np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start))
    return (int(inside[0]), int(inside[-1])) if len(inside) else (_NONE, _NONE)
