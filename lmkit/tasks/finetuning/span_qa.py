"""Answer a question with a slice of its context, or say that there is none."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.records import Question
from lmkit.metrics.answers import Squad
from lmkit.models.heads import bilstm_if, through_bilstm
from lmkit.models.model import Model
from lmkit.nn.packed import starts_of
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task, TaskState
from lmkit.tasks.common.answer_spans import (
    Window,
    best_threshold,
    log_totals,
    ranked_spans,
    window_count,
)
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.lengths import LengthOptions
from lmkit.tasks.common.questions import QuestionSchema
from lmkit.tasks.common.sequence_level import bilstm_option
from lmkit.text.words import whole_characters


@dataclass(frozen=True)
class AnswerOptions(LengthOptions):
    """Questions"""

    doc_stride: int | None = option(
        None, "Tokens by which windows advance. Default: 128.", minimum=1
    )
    max_question_length: int | None = option(
        None, "Longer questions are cut. Default: 64.", minimum=1
    )
    max_answer_length: int = option(30, "Most tokens in an answer.", minimum=1)
    nbest: int | None = option(None, "Also list this many best answers.", minimum=1, maximum=400)
    null_threshold: float | None = option(
        None,
        "No answer is given if its score beats the best span's by more. "
        "Default: tuned during validation.",
    )


@dataclass(frozen=True)
class SpanQaOptions(AnswerOptions):
    """Questions"""

    bilstm: bool = bilstm_option()


@dataclass(frozen=True)
class _Windows:
    """Each field has an entry for each window."""

    question: np.ndarray
    question_size: np.ndarray
    start: np.ndarray
    size: np.ndarray
    offset: np.ndarray
    """Where the context begins in the model's input."""


class _Span(NamedTuple):
    score: float
    text: str
    start: int
    end: int
    passage: int = 0


class _Candidates(NamedTuple):
    spans: list[_Span]
    """The best of distinct texts, best first."""
    null: np.ndarray
    """The logits for starting and for ending no answer."""
    totals: np.ndarray
    """See `log_totals`."""

    @property
    def margin(self) -> float:
        return float(self.null.sum()) - self.spans[0].score if self.spans else 0.0


@dataclass(frozen=True)
class SpanQaState(TaskState):
    null_threshold: float | None = None
    """As tuned in validation. A model that has seen no unanswerable question has none."""


@register_task("span-qa", "squad")
class SpanQa(Task):
    Options = SpanQaOptions
    PredictOptions = AnswerOptions
    State = SpanQaState
    state: SpanQaState
    schema = QuestionSchema()
    criteria = ("span",)
    metrics = ("squad",)
    compares = "answer"

    def training_defaults(self) -> dict[str, Any]:
        batch_size = 12 if self.bundle.config.width <= 768 else 24
        return {"lr": 3e-5, "batch_size": batch_size, "max_epoch": 2, "warmup_ratio": 0.1}

    def prepare(self, train: Columns) -> None:
        self.draft.require_roles(*self.bundle.family.template_roles)
        if (train["answers"].lengths == len("[]")).any():
            self.state = replace(self.state, null_threshold=0.0)

    def heads(self) -> dict[str, int]:
        return {"span": 2} | bilstm_if(self.options.bilstm)

    def _logits(self, model: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
        lengths = batch.tokens.lengths
        return model.heads["span"](through_bilstm(model, states, lengths)).split(lengths.tolist())

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        padded = pad_sequence(list(self._logits(model, states, batch)), True, -torch.inf)
        return padded.transpose(1, 2).flatten(0, 1)

    def _null_position(self, length: int) -> int:
        """In a left-to-right model, only the last token can know that no answer came."""
        return length - 1 if self.bundle.config.causal else 0

    def _windows(self, columns: Columns) -> _Windows:
        options, template = self.options, self.bundle.family.template(self.tokenizer)
        limit = self.length_limit(options.max_positions, "--max-positions", 384)
        room = limit - template.overhead(2)
        longest = options.max_question_length or min(64, room // 3)
        stride = options.doc_stride or min(128, max((room - longest) // 2, 1))
        if stride > room - longest:
            raise LmkitError(
                f"--doc-stride {stride} would leave gaps: after a question of {longest} tokens, "
                f"a window holds {max(room - longest, 0)}"
            )
        report_cut(columns["question"].lengths > longest, "questions", longest)
        asked, lengths = columns["question"].lengths.clip(max=longest), columns["context"].lengths
        counts = window_count(lengths, room - asked, stride)
        question = np.repeat(np.arange(len(counts)), counts)
        start = stride * (np.arange(len(question)) - starts_of(counts)[question])
        size = np.minimum(lengths[question] - start, room - asked[question])
        before = len(template.opening) + len(template.between)
        return _Windows(question, asked[question], start, size, asked[question] + before)

    def _examples(self, columns: Columns, windows: _Windows) -> Examples:
        family = self.bundle.family

        def build(index: int, _: LazyRandom) -> Example:
            question = windows.question[index]
            start, size = windows.start[index], windows.size[index]
            parts = [
                columns["question"][question][: windows.question_size[index]],
                columns["context"][question][start : start + size],
            ]
            sequence = family.frame(self.tokenizer, parts)
            span = np.array([columns["first"][question], columns["last"][question]]) - start
            if span[0] >= 0 and span[1] < size:
                return Example([sequence], span + windows.offset[index])
            return Example([sequence], np.full(2, self._null_position(len(sequence.ids))))

        overhead = family.template(self.tokenizer).overhead(2)
        return Examples(windows.question_size + windows.size + overhead, build)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self._examples(columns, self._windows(columns))

    def _candidates(self, columns: Columns, engine: Engine) -> Iterator[_Candidates]:
        windows = self._windows(columns)
        logits = engine.outputs(self._examples(columns, windows), self._logits)
        groups = np.split(np.arange(len(logits)), np.flatnonzero(np.diff(windows.question)) + 1)
        for question, members in enumerate(groups):
            null = min(
                (logits[i][self._null_position(len(logits[i]))] for i in members), key=np.sum
            )
            parts = [
                Window(windows.start[i], logits[i][windows.offset[i] :][: windows.size[i]])
                for i in members
            ]
            passage = columns["passage"].text(question)
            offsets = whole_characters(passage, columns["offsets"][question].reshape(-1, 2))
            ranked = ranked_spans(parts, self.options.max_answer_length)
            spans = (
                _span(x, passage, int(offsets[a, 0]), int(offsets[b, 1])) for x, a, b in ranked
            )
            yield _Candidates(self._distinct(spans), null, log_totals(parts))

    def _distinct(self, spans: Iterable[_Span]) -> list[_Span]:
        found: dict[str, _Span] = {}
        for span in spans:
            if span.text:
                found.setdefault(span.text, span)
            if len(found) == (self.options.nbest or 1):
                break
        return list(found.values())

    def _over_passages(self, each: list[_Candidates]) -> _Candidates:
        """Like the windows of one long context."""
        spans = [span._replace(passage=n) for n, found in enumerate(each) for span in found.spans]
        return _Candidates(
            self._distinct(sorted(spans, key=lambda span: -span.score)),
            min((found.null for found in each), key=np.sum),
            np.logaddexp.reduce([found.totals for found in each]),
        )

    def _answer(self, found: _Candidates, names_passage: bool = False) -> Prediction:
        threshold = self.options.null_threshold
        if threshold is None:
            threshold = np.inf if self.state.null_threshold is None else self.state.null_threshold
        total = float(np.logaddexp(found.totals, found.null).sum())
        no_answer = _Span(float(found.null.sum()), "", 0, 0)

        def shown(span: _Span) -> Prediction:
            place = {"start": span.start, "end": span.end} | (
                {"context": span.passage} if names_passage else {}
            )
            chance = {"probability": min(math.exp(span.score - total), 1.0)}
            return (
                {"answer": span.text, "score": span.score}
                | (place if span.text else dict.fromkeys(place))
                | chance
            )

        ranked = found.spans or [no_answer]
        best = shown(no_answer if found.margin > threshold else ranked[0])
        return best | ({"nbest": list(map(shown, ranked))} if self.options.nbest else {})

    def predict_records(self, records: list[Question], engine: Engine) -> list[Prediction]:
        asked = [
            replace(each, context=passage, contexts=())
            for each in records
            for passage in each.contexts or [each.context]
        ]
        found = self._candidates(self.schema.encode_inputs(asked, self.tokenizer), engine)
        merged = (self._over_passages(list(islice(found, len(x.contexts) or 1))) for x in records)
        return [
            {"id": record.id} | self._answer(candidates, bool(record.contexts))
            for record, candidates in zip(records, merged, strict=True)
        ]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """Also tunes the null threshold, which is saved with the checkpoint."""
        found = list(self._candidates(columns, engine))
        golds = [json.loads(answers) for answers in columns["answers"].texts()]
        if self.state.null_threshold is not None and not all(golds):
            texts = [each.spans[0].text if each.spans else "" for each in found]
            margins = np.array([each.margin for each in found])
            answered, silent = (
                Squad().statistics(each, golds)[:, 1] for each in (texts, [""] * len(texts))
            )
            threshold = best_threshold(margins, answered, silent)
            self.state = replace(self.state, null_threshold=threshold)
        return [self._answer(candidates)["answer"] for candidates in found], golds


def _span(score: float, passage: str, start: int, end: int) -> _Span:
    text = passage[start:end].lstrip()
    return _Span(score, text.rstrip(), end - len(text), end - len(text) + len(text.rstrip()))
