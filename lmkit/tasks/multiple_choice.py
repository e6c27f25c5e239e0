"""Pick one of several answers. Each is read with the context, and one head scores them all."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkit.data.examples import Batch, Example, Examples, LazyRandom, joined
from lmkit.data.store import Columns, Ragged, grouped, token_dtype
from lmkit.inference.engine import Engine
from lmkit.models.model import Model
from lmkit.readers.choices import read_choices
from lmkit.readers.records import Choice
from lmkit.registry import register_task
from lmkit.tasks.base import report_cut
from lmkit.tasks.lengths import LengthOptions, truncate_pair
from lmkit.tasks.roles import Prediction, Supervised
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


@register_task("multiple-choice")
class MultipleChoice(Supervised):
    Options = PredictOptions = LengthOptions
    schema = ChoiceSchema()
    criteria = ("cross-entropy", "auxiliary-lm")
    metrics = ("accuracy",)
    compares = "label"
    answer = "choice"

    def prepare(self, train: Columns) -> None:
        self.draft.require_roles(*self.bundle.family.template_roles)

    def heads(self) -> dict[str, int]:
        return {"classifier": 1}

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        pooled = self.bundle.family.pool(model, states, batch)
        scores = self.bundle.family.score_choices(model.heads["classifier"], pooled, batch)[:, 0]
        each = scores.split(batch.sequence_counts.tolist())
        return pad_sequence(list(each), batch_first=True, padding_value=-torch.inf)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        family = self.bundle.family
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(2)
        lengths: Ragged = columns["choice_lengths"]

        def build(index: int, _: LazyRandom) -> Example:
            context, question = columns["context"][index], columns["question"][index]
            choices = np.split(columns["choices"][index], lengths[index].cumsum()[:-1])
            # All the choices get the same context, which gives way before the question does.
            given, answer = truncate_pair(
                len(context) + len(question), max(map(len, choices)), limit - overhead
            )
            first = joined(context[: max(given - len(question), 0)], question)[:given]
            sequences = [
                family.frame(self.tokenizer, [first, choice[:answer]]) for choice in choices
            ]
            return Example(sequences, max(int(columns["answer"][index]), 0))

        shared = columns["context"].lengths + columns["question"].lengths + overhead
        whole, firsts = np.repeat(shared, lengths.lengths) + lengths.values, lengths.offsets[:-1]
        report_cut(np.maximum.reduceat(whole, firsts) > limit, "questions", limit)
        sizes = np.add.reduceat(whole.clip(max=limit), firsts)
        return Examples(
            sizes, build, sparse=self.has_own_criterion and not family.pools_every_token
        )

    def work(self, records: list[Choice]) -> int:
        return super().work(records) + sum(len(x.rest) * len(x.choices) for x in records)

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        found = engine.outputs(self.examples(columns), self.label_shares)
        counts = columns["choice_lengths"].lengths
        return [
            {"choice": int(shares.argmax()), "scores": shares[:count].tolist()}
            for shares, count in zip(found, counts, strict=True)
        ]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[answer] for answer in columns["answer"].tolist()]
