"""Sentence vectors, trained as in Sentence-BERT: one model reads each text of an example alone."""

from collections.abc import Iterable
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
from lmkit.tasks.common.lengths import LengthOptions, cut_to_fit
from lmkit.tasks.common.prompts import with_prompt


@dataclass(frozen=True)
class PoolingOptions(LengthOptions):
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
    states: Tensor, batch: Batch, pooling: str, skipped: Iterable[int] = (0,)
) -> Tensor:
    """A row for each sequence. The texts of an example, in turn, have first tokens `skipped`."""
    lengths, device = batch.tokens.lengths, states.device
    counts = np.resize(list(skipped), len(lengths))
    if pooling == "cls":
        return states[batch.read_rows + (to_device(counts, device) if counts.any() else 0)]
    if counts.any():
        firsts = np.repeat(starts_of(lengths) + counts, lengths)
        states = states[to_device(np.flatnonzero(np.arange(len(firsts)) >= firsts), device)]
    return pooled(states, lengths - counts, "mean" if pooling == "mean" else "amax")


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

    def _vectors(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """(examples, texts, width)"""
        prompts = self._prompts(len(batch.tokens.lengths) // batch.size)
        skipped = [prompt_size(self.bundle, x) if self.state.skips_prompt else 0 for x in prompts]
        vectors = sequence_vectors(states, batch, self.options.pooling, skipped)
        for name in self._projection:
            vectors = model.heads[name](vectors)
        vectors = F.normalize(vectors) if self.options.normalize else vectors
        # The head for labelled pairs reads whole vectors.
        is_whole = self.criterion == "cross-entropy"
        dimensions = None if is_whole else self.state.dimensions
        return vectors[:, :dimensions].unflatten(0, (batch.size, -1))

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        vectors = self._vectors(model, states, batch)
        if self.criterion != "cross-entropy":
            return vectors
        u, v = vectors.unbind(1)
        return model.heads["pair"](torch.cat([u, v, (u - v).abs()], dim=1))

    def _inputs(self, columns: Columns, labels: list[Any] | None = None) -> Examples:
        texts, family = texts_of(columns), self.bundle.family
        if self.criterion:  # Stored data has no prompts, where `predict_records` has put them in.
            prompts = zip(texts, self._prompts(len(texts)), strict=True)
            texts = [with_prompt(column, prompt, self.tokenizer) for column, prompt in prompts]
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(1)
        lengths, room = np.array([column.lengths for column in texts]) + overhead, limit - overhead
        report_cut(lengths > limit, "texts", limit)

        def build(index: int, _: LazyRandom) -> Example:
            fitted = (cut_to_fit([x[index]], room, False, self.state.cuts_start) for x in texts)
            sequences = [family.frame(self.tokenizer, parts) for (parts,) in fitted]
            return Example(sequences, labels[index] if labels else None)

        return Examples(lengths.clip(max=limit).sum(0), build)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        if self.criterion == "in-batch" and len(texts_of(columns)) > 1:
            return self._inputs(columns, _identities(columns))
        if len(texts_of(columns)) != (3 if self.criterion == "triplet" else 2):
            raise LmkitError(
                "the validation data must have as many texts in a row as the training data"
            )
        if self.state.range and self.state.lowest is not None:
            cosines = (numeric_labels(columns) - self.state.lowest) / self.state.range
            return self._inputs(columns, cosines.tolist())
        return self._inputs(columns, label_numbers(columns, self.labels) if self.labels else None)

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        if len(engine.models) > 1 or len(texts_of(columns)) > 2:
            raise LmkitError(
                "--task embedding takes one --model, and one text or a pair for each input"
            )
        found = engine.outputs(self._inputs(columns), self._vectors)
        return [
            {"embedding": each[0].tolist()}
            if len(each) == 1
            else {"value": self._similarity(*each)}
            for each in found
        ]

    def predict_records(self, records: list[Labelled], engine: Engine) -> list[Prediction]:
        prompt = self._prompt
        prompted = [replace(x, texts=tuple(prompt + text for text in x.texts)) for x in records]
        return super().predict_records(prompted, engine)

    def _similarity(self, u: np.ndarray, v: np.ndarray) -> float:
        if order := DISTANCE_ORDERS.get(self.options.similarity):
            return -float(np.linalg.norm(u - v, order))
        lengths = 1 if self.options.similarity == "dot" else np.linalg.norm(u) * np.linalg.norm(v)
        return float(u @ v / max(lengths, 1e-12))

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        if self.criterion == "cosine":
            values = [each["value"] for each in self.predict(columns, engine)]
            return values, [[value] for value in numeric_labels(columns).tolist()]
        names = self.labels
        found = engine.outputs(self._inputs(columns), lambda *x: self.readout(*x).argmax(1))
        return [names[int(number)] for number in found], gold_labels(columns, names)
