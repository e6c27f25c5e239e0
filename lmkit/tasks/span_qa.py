"""Answer a question with a slice of its context, or say that there is none."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns, Ragged, token_dtype
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.inference.spans import Window, best_threshold, ranked_spans, window_count
from lmkit.metrics.answers import Squad
from lmkit.models.model import Model, bilstm_head, through_bilstm
from lmkit.nn.packed import starts_of
from lmkit.options import option
from lmkit.readers.questions import read_questions
from lmkit.readers.records import Question
from lmkit.registry import register_task
from lmkit.tasks.base import report_cut
from lmkit.tasks.lengths import LengthOptions
from lmkit.tasks.roles import Prediction, Supervised
from lmkit.tasks.schema import Schema, token_column
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.tokenization.words import whole_characters

_NONE = -1


class QuestionSchema(Schema):
    read_options = ("dataset",)
    token_columns = ("question", "context")
    read = staticmethod(read_questions)

    def row_of(self, parts: list[Any]) -> dict[str, Any] | None:
        return {"question": parts[0], "context": parts[1]} if len(parts) == 2 else None

    def texts(self, record: Question) -> tuple[str, ...]:
        return record.question, record.context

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
            "offsets": Ragged.of([each.ravel().tolist() for each in offsets], "<u4"),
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

    bilstm: bool = option(False, "Put a new two-layer BiLSTM under the head.")


@dataclass(frozen=True)
class _Windows:
    """Each field has an entry for each window."""

    question: np.ndarray
    question_size: np.ndarray
    start: np.ndarray
    size: np.ndarray
    offset: np.ndarray
    """Where the context begins in the model's input."""


@register_task("span-qa", "squad")
class SpanQa(Supervised):
    Options = SpanQaOptions
    PredictOptions = AnswerOptions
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
            self.bundle.trained_for.fitted["null_threshold"] = 0.0

    def heads(self) -> dict[str, int]:
        return {"span": 2} | bilstm_head(self.options.bilstm)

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

    def _candidates(
        self, columns: Columns, engine: Engine
    ) -> Iterator[tuple[dict[str, float], float]]:
        """For each question: its best distinct answers with their scores, and the null score."""
        windows = self._windows(columns)
        logits = engine.outputs(self._examples(columns, windows), self._logits)
        groups = np.split(np.arange(len(logits)), np.flatnonzero(np.diff(windows.question)) + 1)
        for question, members in enumerate(groups):
            null = min(float(logits[i][self._null_position(len(logits[i]))].sum()) for i in members)
            parts = [
                Window(windows.start[i], logits[i][windows.offset[i] :][: windows.size[i]])
                for i in members
            ]
            passage = columns["passage"].text(question)
            offsets = whole_characters(passage, columns["offsets"][question].reshape(-1, 2))
            answers: dict[str, float] = {}
            for score, first, last in ranked_spans(parts, self.options.max_answer_length):
                if text := passage[offsets[first, 0] : offsets[last, 1]].strip():
                    answers.setdefault(text, score)
                if len(answers) == (self.options.nbest or 1):
                    break
            yield answers or {"": null}, null

    def _answer(self, answers: dict[str, float], null: float) -> Prediction:
        threshold = self.options.null_threshold
        if threshold is None:
            threshold = self.bundle.trained_for.fitted.get("null_threshold", np.inf)
        text, score = next(iter(answers.items()))
        if null - score > threshold:
            text, score = "", null
        best = {"answer": text, "score": score}
        ranked = [{"answer": text, "score": score} for text, score in answers.items()]
        return best | ({"nbest": ranked} if self.options.nbest else {})

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        found = zip(columns["id"].texts(), self._candidates(columns, engine), strict=True)
        return [{"id": identifier} | self._answer(*candidates) for identifier, candidates in found]

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """Also tunes the null threshold, which is saved with the checkpoint."""
        found = list(self._candidates(columns, engine))
        golds = [json.loads(answers) for answers in columns["answers"].texts()]
        fitted = self.bundle.trained_for.fitted
        if "null_threshold" in fitted and not all(golds):
            texts = [next(iter(answers)) for answers, _ in found]
            margins = np.array([null - max(answers.values()) for answers, null in found])
            answered, silent = (
                Squad().statistics(each, golds)[:, 1] for each in (texts, [""] * len(texts))
            )
            fitted["null_threshold"] = best_threshold(margins, answered, silent)
        return [self._answer(*candidates)["answer"] for candidates in found], golds
