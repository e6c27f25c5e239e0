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
from lmkit.tasks.common.lengths import truncate_pair
from lmkit.tasks.common.windows import (
    SEE_LONG_TEXTS,
    Windowing,
    WindowOptions,
    as_windows,
    mean_over_windows,
    pooled_outputs,
)


@register_task("multiple-choice")
class MultipleChoice(Task):
    Options = PredictOptions = WindowOptions
    schema = ChoiceSchema()
    criteria = ("cross-entropy", "auxiliary-lm")
    metrics = ("accuracy",)
    compares = "label"
    answer = "choice"

    def prepare(self, train: Columns) -> None:
        self.draft.require_roles(*self.bundle.family.template_roles)

    def heads(self) -> dict[str, int]:
        return {"classifier": 1}

    def _scores(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        pooled = self.bundle.family.pool(model, states, batch)
        return self.bundle.family.score_choices(model.heads["classifier"], pooled, batch)

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        scores = mean_over_windows(self._scores(model, states, batch), batch)
        return _by_example(scores, batch.text_counts)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self._inputs(columns, is_training=True)

    def _inputs(self, columns: Columns, is_training: bool) -> Examples:
        family, long_texts = self.bundle.family, self.options.long_texts
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(2)
        lengths: Ragged = columns["choice_lengths"]

        def build(index: int, rng: LazyRandom | None = None) -> Example:
            context, question = columns["context"][index], columns["question"][index]
            choices = np.split(columns["choices"][index], lengths[index].cumsum()[:-1])
            # All the choices get the same context, which gives way before the question does.
            given, answer = truncate_pair(
                len(context) + len(question), max(map(len, choices)), limit - overhead
            )
            if long_texts == "cut":
                firsts = [joined(context[: max(given - len(question), 0)], question)[:given]]
                choices = [choice[:answer] for choice in choices]
            elif len(context) and 2 * len(question) <= given:
                fitting = Windowing(given - len(question), long_texts, is_training=is_training)
                firsts = [joined(part, question) for (part,) in fitting.windows([context], 0, rng)]
            else:
                firsts = [joined(context, question)]
            pairs, sequences = Windowing(limit - overhead, long_texts, is_training=is_training), []
            for choice in choices:
                views = (
                    view for first in firsts for view in pairs.windows([first, choice], 0, rng)
                )
                sequences += as_windows(family.frame(self.tokenizer, view) for view in views)
            return Example(sequences, max(int(columns["answer"][index]), 0))

        shared = columns["context"].lengths + columns["question"].lengths + overhead
        whole, starts = np.repeat(shared, lengths.lengths) + lengths.values, lengths.offsets[:-1]
        too_long = np.maximum.reduceat(whole, starts) > limit
        sizes = np.add.reduceat(whole.clip(max=limit), starts)
        if long_texts == "cut":
            report_cut(too_long, "questions", limit, SEE_LONG_TEXTS)
            return Examples(sizes, build, not family.pools_every_token)
        for index in np.flatnonzero(too_long).tolist():
            sizes[index] = sum(sequence.size for sequence in build(index).sequences)
        return Examples(sizes, build, not family.pools_every_token, bool(too_long.any()))

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        def probs(_: Model, scores: Tensor, counts: np.ndarray) -> Tensor:
            return _by_example(scores, counts).float().softmax(1)

        found = pooled_outputs(engine, self._inputs(columns, False), self._scores, probs)
        counts = columns["choice_lengths"].lengths
        return [
            {"choice": int(probs.argmax()), "scores": probs[:count].tolist()}
            for probs, count in zip(found, counts, strict=True)
        ]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[answer] for answer in columns["answer"].tolist()]


def _by_example(scores: Tensor, counts: np.ndarray) -> Tensor:
    each = scores[:, 0].split(counts.tolist())
    return pad_sequence(list(each), batch_first=True, padding_value=-torch.inf)
