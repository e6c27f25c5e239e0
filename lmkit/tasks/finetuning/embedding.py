"""Sentence vectors, trained as in Sentence-BERT: one model reads each text of an example alone."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.records import Labelled
from lmkit.models.bundle import Bundle
from lmkit.models.heads import PROJECTIONS
from lmkit.models.model import Model
from lmkit.nn.packed import pooled, starts_of
from lmkit.options import names, option
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.runtime.devices import to_device
from lmkit.tasks.base import Prediction, Task, TaskState, inherited_options
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.labelled import (
    LabelledSchema,
    gold_labels,
    label_names,
    label_numbers,
    numeric_labels,
    texts_of,
)
from lmkit.tasks.common.prompts import prompt_length, with_prompt
from lmkit.tasks.common.windows import (
    SEE_LONG_TEXTS,
    Windowing,
    WindowOptions,
    as_windows,
    mean_over_windows,
    pooled_outputs,
)


@dataclass(frozen=True)
class PoolingOptions(WindowOptions):
    """Embedding"""

    pooling: Literal["mean", "cls", "max"] = option(
        "mean", "cls is the state that a classifier of this family reads."
    )


@dataclass(frozen=True)
class EmbeddingOptions(PoolingOptions):
    """Embedding"""

    normalize: bool = option(False, "Give vectors of length 1.")
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = option(
        "cosine", "The value of a pair. The last two are distances with a minus sign."
    )


@dataclass(frozen=True)
class PromptOptions(EmbeddingOptions):
    """Embedding"""

    prompt: str | None = option(None, "Put this before each text. Default: the model's usual one.")
    prompt_name: str | None = option(None, "Use the model's prompt of this name, such as query.")


DISTANCE_ORDERS = {"manhattan": 1, "euclidean": 2}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class EmbeddingState(TaskState):
    kept = ("prompt", "prompts", "skips_prompt", "dimensions", "cuts_start")

    prompt: str = ""
    """The usual one, which goes before each text."""
    skips_prompt: bool = False
    """A prompt's tokens are left out of the pooling."""
    prompts: dict[str, str] = field(default_factory=dict)
    dimensions: int | None = None
    """Vectors are cut to so many numbers."""
    lowest: float | None = None
    range: float | None = None
    """With `lowest`, the scores in the training data that stand for cosines from 0 to 1."""

    def side_prompt(self, side: str) -> str | None:
        """The model's own prompt for a `query` or a `document`."""
        return next((self.prompts[x] for x in _PROMPT_NAMES[side] if x in self.prompts), None)


def sequence_vectors(
    states: Tensor, batch: Batch, pooling: str, skipped: Collection[int] = ()
) -> Tensor:
    """A row for each sequence. The texts of an example, in turn, have first tokens `skipped`."""
    lengths, device = batch.tokens.lengths, states.device
    if not any(skipped):
        return states[batch.pooled_rows] if pooling == "cls" else pooled(states, lengths, pooling)
    counts = np.resize(list(skipped), batch.opens_text.sum()).repeat(batch.window_counts)
    if pooling == "cls":
        return states[batch.pooled_rows + to_device(counts, device)]
    firsts = np.repeat(starts_of(lengths) + counts, lengths)
    states = states[to_device(np.flatnonzero(np.arange(len(firsts)) >= firsts), device)]
    return pooled(states, lengths - counts, pooling)


def prompt_size(bundle: Bundle, prompt: str) -> int:
    """How many tokens at the start of an input belong to its prompt, or come before that."""
    if not prompt:
        return 0
    (ids,) = bundle.tokenizer.encode([prompt])
    return len(bundle.family.template(bundle.tokenizer).opening) + len(ids)


def _identities(columns: Columns) -> list[np.ndarray]:
    """For each example, a number for each of its texts that equal texts share."""
    numbers: dict[bytes, int] = {}
    keys = ([x[n].tobytes() for x in texts_of(columns)] for n in range(len(columns["text"])))
    return [np.array([numbers.setdefault(key, len(numbers)) for key in row]) for row in keys]


def _are_numbers(columns: Columns) -> bool:
    try:
        numeric_labels(columns)
    except LmkitError:
        return False
    return True


@register_task("embedding")
class Embedding(Task):
    Options, PredictOptions = EmbeddingOptions, PromptOptions
    State = EmbeddingState
    state: EmbeddingState
    schema = LabelledSchema(triplets=True)
    criteria = ("cosine", "cross-entropy", "triplet", "in-batch")
    fits_any_model = True

    @property
    def metrics(self) -> tuple[str, ...]:
        fitting = {"cosine": ("spearman", "pearson"), "cross-entropy": ("accuracy",)}
        return fitting.get(self.criterion, ())

    @classmethod
    def default_options(cls, bundle: Bundle) -> dict[str, Any]:
        return super().default_options(bundle) | inherited_options(cls, bundle, *names(cls.Options))

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        if len(texts_of(train)) == 1:
            raise LmkitError(
                "--task embedding trains on pairs or triplets; give --text-column for each text"
            )
        if len(texts_of(train)) == 3:
            return ("in-batch", "triplet")
        if not train["label"].lengths.any():
            log.info("the pairs have no labels, so each is taken to belong together")
            return ("in-batch",)
        return ("cosine", "cross-entropy") if _are_numbers(train) else ("cross-entropy",)

    def training_defaults(self) -> dict[str, Any]:
        epochs = 4 if self.criterion == "cosine" else 1
        size = 32 if self.criterion == "in-batch" else 16
        return {"batch_size": size, "lr": 2e-5, "warmup_ratio": 0.1, "max_epoch": epochs}

    def prepare(self, train: Columns) -> None:
        self.labels = label_names(train, self.labels) if self.criterion == "cross-entropy" else []
        if self.labels and set(self._projection.values()) - {self.bundle.config.width}:
            raise LmkitError(
                "this model projects its vectors to another size, and so trains on scored pairs "
                "or on triplets, but not on labelled pairs"
            )
        self._require_fitting_similarity()
        if self.criterion == "cosine":
            values = numeric_labels(train)
            # Not from the lowest score that occurs, which may be that of a pair that is alike.
            lowest, highest = min(float(values.min()), 0.0), max(float(values.max()), 1.0)
            self.state = replace(self.state, lowest=lowest, range=highest - lowest)
            log.info("scores from %g to %g stand for cosines from 0 to 1", lowest, highest)
            if not np.ptp(values):
                log.warning(
                    "every pair has the score %g, so nothing keeps unlike texts apart; "
                    "add such pairs, or train on triplets",
                    values[0],
                )

    def _require_fitting_similarity(self) -> None:
        """Among vectors of length 1, the dot product and the distance rank as cosines do."""
        similarity, is_unit = self.options.similarity, self.options.normalize
        fits = similarity == "cosine" or (is_unit and similarity in ("dot", "euclidean"))
        if self.criterion in ("cosine", "in-batch") and not fits:
            raise LmkitError(
                f"--criterion {self.criterion} trains cosines, and this model would be compared by "
                f"--similarity {similarity}; pass --similarity cosine"
            )

    def heads(self) -> dict[str, int]:
        labels = self.labels
        return self._projection | ({"pair": len(labels)} if labels else {})

    @property
    def _projection(self) -> dict[str, int]:
        heads = self.bundle.metadata.heads
        return {name: heads[name] for name in PROJECTIONS if name in heads}

    @cached_property
    def _prompt(self) -> str:
        asked = self.predict_options or PromptOptions()
        if asked.prompt_name is None:
            return self.state.prompt if asked.prompt is None else asked.prompt
        if asked.prompt is not None:
            raise LmkitError("give --prompt or --prompt-name, not both")
        if asked.prompt_name not in (named := self.state.prompts):
            raise LmkitError(f"--prompt-name: the model has {', '.join(named) or 'no prompts'}")
        return named[asked.prompt_name]

    def _prompts(self, count: int) -> list[str]:
        """For each text of an example. In training on matches, each side has its own."""
        sides = ["query", *["document"] * (count - 1)]
        is_sided = self.criterion in ("in-batch", "triplet")
        return [(is_sided and self.state.side_prompt(side)) or self._prompt for side in sides]

    def _pool(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        prompts = self._prompts(batch.opens_text.sum() // batch.size)
        skipped = [prompt_size(self.bundle, x) if self.state.skips_prompt else 0 for x in prompts]
        return sequence_vectors(states, batch, self.options.pooling, skipped)

    def _vectors(self, model: Model, vectors: Tensor, counts: np.ndarray) -> Tensor:
        """(examples, texts, width), from each text's pooled states."""
        for name in self._projection:
            vectors = model.heads[name](vectors)
        vectors = F.normalize(vectors) if self.options.normalize else vectors
        # The head for labelled pairs reads whole vectors.
        is_whole = self.criterion == "cross-entropy"
        dimensions = None if is_whole else self.state.dimensions
        return vectors[:, :dimensions].unflatten(0, (len(counts), -1))

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        rows = mean_over_windows(self._pool(model, states, batch), batch)
        return self._compared(model, rows, batch.text_counts)

    def _compared(self, model: Model, rows: Tensor, counts: np.ndarray) -> Tensor:
        vectors = self._vectors(model, rows, counts)
        if self.criterion != "cross-entropy":
            return vectors
        u, v = vectors.unbind(1)
        return model.heads["pair"](torch.cat([u, v, (u - v).abs()], dim=1))

    @cached_property
    def _overhead(self) -> int:
        return self.bundle.family.template(self.tokenizer).overhead(1)

    @property
    def _room(self) -> int:
        return self.length_limit(self.options.max_positions, "--max-positions") - self._overhead

    def text_room(self) -> int:
        """The most tokens of a text that is read in one piece, after its prompt."""
        return self._room - prompt_length(self._prompt, self.tokenizer)

    def _inputs(self, columns: Columns, is_training: bool = False) -> Examples:
        texts, family, room = texts_of(columns), self.bundle.family, self._room
        prompts = self._prompts(len(texts))
        if self.criterion:  # Stored data has no prompts, where `predict_records` has put them in.
            texts = [
                with_prompt(*pair, self.tokenizer) for pair in zip(texts, prompts, strict=True)
            ]
        fitting = Windowing(room, self.options.long_texts, self.state.cuts_start, is_training)
        openings = [prompt_length(prompt, self.tokenizer) for prompt in prompts]

        def build(index: int, rng: LazyRandom) -> Example:
            sequences = []
            for column, opening in zip(texts, openings, strict=True):
                views = fitting.windows([column[index]], opening, rng)
                sequences += as_windows(family.frame(self.tokenizer, x) for x in views)
            return Example(sequences)

        lengths = np.array([column.lengths for column in texts])
        sizes, too_long = lengths.clip(max=room) + self._overhead, lengths > room
        if fitting.cuts:
            report_cut(too_long, "texts", room + self._overhead, SEE_LONG_TEXTS)
            return Examples(sizes.sum(0), build)
        for side, index in np.argwhere(too_long).tolist():
            sizes[side, index] *= len(fitting.windows([texts[side][index]], openings[side]))
        return Examples(sizes.sum(0), build, has_windows=bool(too_long.any()))

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        labels, inputs = self._labels(columns), self._inputs(columns, is_training=True)

        def build(index: int, rng: LazyRandom) -> Example:
            return Example(inputs.build(index, rng).sequences, labels[index] if labels else None)

        return replace(inputs, build=build)

    def _labels(self, columns: Columns) -> list[Any]:
        if self.criterion == "in-batch" and len(texts_of(columns)) > 1:
            return _identities(columns)
        if len(texts_of(columns)) != (3 if self.criterion == "triplet" else 2):
            raise LmkitError(
                "the validation data must have as many texts in a row as the training data"
            )
        if self.state.range and self.state.lowest is not None:
            cosines = (numeric_labels(columns) - self.state.lowest) / self.state.range
            return cosines.tolist()
        return label_numbers(columns, self.labels) if self.labels else []

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        if len(engine.models) > 1 or len(texts_of(columns)) > 2:
            raise LmkitError(
                "--task embedding takes one --model, and one text or a pair for each input"
            )
        found = pooled_outputs(engine, self._inputs(columns), self._pool, self._vectors)
        return [
            {"embedding": each[0]} if len(each) == 1 else {"value": self.similarity(*each)}
            for each in found
        ]

    def predict_records(self, records: list[Labelled], engine: Engine) -> list[Prediction]:
        prompt = self._prompt
        prompted = [replace(x, texts=tuple(prompt + text for text in x.texts)) for x in records]
        return super().predict_records(prompted, engine)

    def similarity(self, u: np.ndarray, v: np.ndarray) -> float:
        if order := DISTANCE_ORDERS.get(self.options.similarity):
            return -float(np.linalg.norm(u - v, order))
        lengths = 1 if self.options.similarity == "dot" else np.linalg.norm(u) * np.linalg.norm(v)
        return float(u @ v / max(lengths, 1e-12))

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        if self.criterion == "cosine":
            values = [each["value"] for each in self.predict(columns, engine)]
            return values, [[value] for value in numeric_labels(columns).tolist()]
        names = self.labels
        found = pooled_outputs(engine, self._inputs(columns), self._pool, self._compared)
        return [names[logits.argmax()] for logits in found], gold_labels(columns, names)
