"""Pick one of several answers. Each is read with the context, and one head scores them all."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkit.data.examples import Batch, Example, Examples, LazyRandom, joined
from lmkit.data.store import Columns, Ragged
from lmkit.engine.engine import Engine
from lmkit.models.model import Model
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task
from lmkit.tasks.common.choices import ChoiceSchema
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.lengths import LengthOptions, truncate_pair


@register_task("multiple-choice")
class MultipleChoice(Task):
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
        return Examples(sizes, build, sparse=not family.pools_every_token)

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        examples = self.examples(columns)
        found = engine.outputs(examples, lambda *given: self.readout(*given).float().softmax(1))
        counts = columns["choice_lengths"].lengths
        return [
            {"choice": int(probs.argmax()), "scores": probs[:count].tolist()}
            for probs, count in zip(found, counts, strict=True)
        ]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[answer] for answer in columns["answer"].tolist()]
