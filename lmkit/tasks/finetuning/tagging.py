"""A tag for every word, read from the state of its first sub-token."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice, pairwise
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lmkit.criteria.class_weights import ClassWeightOptions
from lmkit.data.examples import NO_TARGET, Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns, Ragged, grouped, token_dtype
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.records import Tagged
from lmkit.io.readers.tag_schemes import as_bio, entities, marks_entity
from lmkit.io.readers.tagged import read_tagged
from lmkit.models.heads import bilstm_if, through_bilstm
from lmkit.models.model import Model
from lmkit.nn.packed import starts_of
from lmkit.options import option, refuse
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task, TaskState
from lmkit.tasks.common.lengths import LengthOptions
from lmkit.tasks.common.sequence_level import bilstm_option
from lmkit.tasks.prediction.features import layers_named
from lmkit.tasks.schema import Schema
from lmkit.text.words import WordSplitter, word_offsets
from lmkit.tokenization.tokenizer import Tokenizer


class TaggedSchema(Schema):
    read_options = ("dataset", "text_column", "label_column")
    token_columns = ("text",)

    def read(self, inputs: Inputs) -> Iterator[Tagged]:
        for record in read_tagged(inputs):
            tags = record.tags and as_bio(record.tags)
            if tags != record.tags:
                inputs.counts["of them rewritten from IOB1 to BIO"] += 1
            yield replace(record, tags=tags)

    def row_of(self, parts: list[Any]) -> dict[str, Any] | None:
        return {"words": parts}

    def texts(self, record: Tagged) -> tuple[str, ...]:
        return (" ".join(record.words),)

    def can_start_window(self, record: Tagged) -> bool:
        return record.opens_document

    def encode(self, records: list[Tagged], tokenizer: Tokenizer, space: str = " ") -> Columns:
        """With its `space`, a word has the tokens that it has in running text."""
        words = list(dict.fromkeys(word for record in records for word in record.words))
        # A word that the tokenizer drops, such as a zero-width space, still needs a state.
        stand_in = [tokenizer.ids.get("unk", tokenizer.ordinary_ids[0])]
        encoded = tokenizer.encode([space + word for word in words])
        ids = {word: each or stand_in for word, each in zip(words, encoded, strict=True)}
        pieces = [ids[word] for record in records for word in record.words]
        tokens, lengths = grouped(
            pieces, [len(record.words) for record in records], token_dtype(tokenizer)
        )
        return {
            "text": tokens,
            "word_lengths": lengths,
            "words": Ragged.of_texts([json.dumps(record.words) for record in records]),
            "tags": Ragged.of_texts([json.dumps(record.tags or []) for record in records]),
            "opens_document": np.array([record.opens_document for record in records]),
        }


@dataclass(frozen=True)
class ContextOptions(LengthOptions):
    """Tagging"""

    context: Literal["sentence", "document"] = option(
        "sentence", "How much the model sees around a word."
    )


@dataclass(frozen=True)
class TaggingOptions(ContextOptions):
    """Tagging"""

    bilstm: bool = bilstm_option()
    feature_based: bool = option(
        False, "Freeze the model, and train a BiLSTM on some of its layers."
    )
    feature_layers: str | None = option(
        None, "Those layers, such as -1,-2, or all. The embeddings are 0. Default: the last four."
    )
    weighted_sum: bool = option(
        False, "Add those layers with learned weights, and not side by side."
    )


def _lists(column: Ragged) -> list[list[str]]:
    return [json.loads(text) for text in column.texts()]


def _best_of(probs: Tensor) -> Tensor:
    """(words, 2): the highest share, and its tag's number."""
    best, numbers = probs.max(1)
    return torch.stack([best, numbers.float()], 1)


def _with_entities(
    words: list[str], text: str | None, tags: list[str], scores: list[float]
) -> Prediction:
    offsets, whole = word_offsets(words, text), " ".join(words) if text is None else text
    found = []
    for kind, first, after in sorted(entities(tags), key=lambda entity: entity[1]):
        start, end, score = offsets[first][0], offsets[after - 1][1], fmean(scores[first:after])
        found.append(
            {"text": whole[start:end], "type": kind, "start": start, "end": end, "score": score}
        )
    return {"words": words, "tags": tags, "entities": found}


@dataclass(frozen=True)
class TaggingState(TaskState):
    words: dict[str, Any] = field(default_factory=dict)
    """The settings of a `WordSplitter` that splits raw text as the training data was split."""
    bare_words: bool = False
    """A word gets no space before it, as a published tagger's tokenizer decides that."""


@register_task("tagging", "ner")
class Tagging(Task):
    Options = TaggingOptions
    PredictOptions = ContextOptions
    State = TaggingState
    state: TaggingState
    schema: TaggedSchema = TaggedSchema()
    compares = "tags"
    answer = "tags"

    def training_defaults(self) -> dict[str, Any]:
        if self.options.feature_based:
            return {"lr": 1e-3, "max_epoch": 10}
        # With its document, an example holds some ten times as many words.
        return {"lr": 5e-5, "batch_size": 4 if self.options.context == "document" else 32}

    @property
    def metrics(self) -> tuple[str, ...]:
        has_entities = any(map(marks_entity, self.labels))
        return ("entity-f1", "tag-accuracy") if has_entities else ("tag-accuracy",)

    def prepare(self, train: Columns) -> None:
        bundle = self.draft
        bundle.require_roles(*bundle.family.template_roles)
        tags = {tag for sentence in _lists(train["tags"]) for tag in sentence}
        if len(tags) == 1:
            log.warning("every training word has the tag %r; check --label-column", min(tags))
        words = (word for sentence in _lists(train["words"]) for word in [*sentence, ""])
        self.state = replace(self.state, words=asdict(WordSplitter.learned_from(words)))
        # A few new tags beside the model's own are corrections. Many are another task's.
        new = sorted(tags - set(self.labels))
        self.labels = [*self.labels, *new] if 2 * len(new) < len(tags) else sorted(tags)
        if self.options.feature_based:
            depth, named = bundle.model.stack.depth, self.options.feature_layers
            last_four = tuple(range(-1, -1 - min(4, depth), -1))
            layers = layers_named(named, depth, "--feature-layers") if named else last_four
            bundle.reconfigure(
                output_layers=layers, dropout=0.0, attention_dropout=0.0, activation_dropout=0.0
            )
        else:
            chosen = [x for x in ("feature_layers", "weighted_sum") if getattr(self.options, x)]
            refuse(chosen, "a run without --feature-based")

    def heads(self) -> dict[str, int]:
        recurrent = bilstm_if(self.options.bilstm or self.options.feature_based)
        if self.options.weighted_sum:
            recurrent = {"layer_sum": len(self.bundle.config.output_layers), "bilstm": 1}
        return {"tagger": len(self.labels)} | recurrent

    def class_weights(self, train: Columns, options: ClassWeightOptions) -> np.ndarray:
        counts = Counter(chain.from_iterable(_lists(train["tags"])))
        return options.among_classes(self.labels, np.array([counts[x] for x in self.labels]))

    def trains(self, name: str) -> bool:
        return name.startswith("heads.") or not self.options.feature_based

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        words = states[batch.target_rows]
        words = model.heads["layer_sum"](words) if self.options.weighted_sum else words
        return model.heads["tagger"](through_bilstm(model, words, batch.target_counts))

    def _windows(self, columns: Columns, room: int) -> np.ndarray:
        """Rows of four token positions: a window's start, the start and end of the part whose
        words it tags, and its end. Each token is in the tagged part of exactly one window."""
        edges = columns["text"].offsets
        if self.options.context == "document":
            edges = edges[np.r_[0, np.flatnonzero(columns["opens_document"]), len(edges) - 1]]
        windows = []
        for start, end in pairwise(np.unique(edges).tolist()):
            step = room if end - start <= room else max(room // 2, 1)
            for first in range(start, end, step):
                last = min(first + step, end)
                left = max(min(first - (room - step) // 2, end - room), start)
                windows.append((left, first, last, min(left + room, end)))
        return np.array(windows, int).reshape(-1, 4)

    def _examples(self, columns: Columns, tags: np.ndarray) -> Examples:
        """`tags` has a number for each word, or NO_TARGET to leave it out."""
        family, tokens = self.bundle.family, columns["text"].values
        template = family.template(self.tokenizer)
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        windows = self._windows(columns, limit - template.overhead(1))
        at_token = np.full(len(tokens), NO_TARGET)
        at_token[starts_of(columns["word_lengths"].values.astype(int))] = tags

        def build(index: int, _: LazyRandom) -> Example:
            left, first, last, right = windows[index]
            sequence = family.frame(self.tokenizer, [tokens[left:right]])
            targets, own = np.full(len(sequence.ids), NO_TARGET), at_token[first:last]
            targets[len(template.opening) + first - left :][: len(own)] = own
            return Example([replace(sequence, targets=targets)], own[own != NO_TARGET])

        return Examples(windows[:, 3] - windows[:, 0] + template.overhead(1), build)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        """A tag that training never saw is left out of the loss. The metrics count it as missed."""
        numbers = {name: number for number, name in enumerate(self.labels)}
        written = chain.from_iterable(_lists(columns["tags"]))
        tags = np.array([numbers.get(tag, NO_TARGET) for tag in written])
        if (tags == NO_TARGET).all():
            raise LmkitError(
                "the validation data has none of the training data's tags; check --label-column"
            )
        return self._examples(columns, tags)

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        return self._tagged(columns, engine, [None] * len(columns["words"]))

    def predict_records(self, records: list[Tagged], engine: Engine) -> list[Prediction]:
        self.tokenizer.warn_of_special_tokens(" ".join(each.words) for each in records)
        columns = self.schema.encode(records, self.tokenizer, "" if self.state.bare_words else " ")
        return self._tagged(columns, engine, [record.text for record in records])

    def _tagged(
        self, columns: Columns, engine: Engine, texts: list[str | None]
    ) -> list[Prediction]:
        def probs(model: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
            each = self.readout(model, states, batch).float().softmax(1)
            # Only an ensemble needs every tag's share, to average them.
            each = each if engine.models[1:] else _best_of(each)
            return each.split(batch.target_counts.tolist())

        every_word = np.zeros(len(columns["word_lengths"].values), int)
        found = engine.outputs(self._examples(columns, every_word), probs)
        names = self.labels
        if engine.models[1:]:
            found = [_best_of(torch.from_numpy(window)).numpy() for window in found]
        tags = (names[int(number)] for window in found for number in window[:, 1])
        scores = (score for window in found for score in window[:, 0].tolist())
        return [
            _with_entities(
                words, text, list(islice(tags, len(words))), list(islice(scores, len(words)))
            )
            for words, text in zip(_lists(columns["words"]), texts, strict=True)
        ]

    def references(self, columns: Columns) -> list[list[Any]]:
        return [[tags] for tags in _lists(columns["tags"])]
