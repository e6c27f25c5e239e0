"""How multiple-choice questions are stored."""

from typing import Any

import numpy as np

from lmkit.data.store import Columns, grouped, token_dtype
from lmkit.io.readers.choices import read_choices
from lmkit.io.readers.records import Choice
from lmkit.tasks.schema import Schema, token_column
from lmkit.tokenization.tokenizer import Tokenizer


class ChoiceSchema(Schema):
    read_options = ("dataset", "text_column", "label_column", "header")
    token_columns = ("context", "question", "choices")
    read = staticmethod(read_choices)

    def row_of(self, parts: list[Any]) -> dict[str, Any] | None:
        names = {2: ("context", "choices"), 3: ("context", "question", "choices")}.get(len(parts))
        return dict(zip(names, parts, strict=True)) if names else None

    def texts(self, record: Choice) -> tuple[str, ...]:
        return (record.context, record.question, *record.choices, *filter(None, [record.rest]))

    def shared_texts(self, record: Choice) -> tuple[str, ...]:
        return (record.context or record.question or " ".join(record.choices),)

    def characters_read(self, records: list[Choice]) -> int:
        return super().characters_read(records) + sum(len(x.rest) * len(x.choices) for x in records)

    def encode(self, records: list[Choice], tokenizer: Tokenizer) -> Columns:
        # The spaces make these read as running text for a byte-level tokenizer.
        questions = [f" {record.question}".rstrip() for record in records]
        choices = tokenizer.encode(
            [f" {choice}{record.rest}" for record in records for choice in record.choices]
        )
        tokens, lengths = grouped(
            choices, [len(record.choices) for record in records], token_dtype(tokenizer)
        )
        return {
            "context": token_column([record.context for record in records], tokenizer),
            "question": token_column(questions, tokenizer),
            "choices": tokens,
            "choice_lengths": lengths,
            "answer": np.array(
                [-1 if record.answer is None else record.answer for record in records], "<i4"
            ),
        }
