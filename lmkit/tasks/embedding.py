"""Sentence vectors, trained as in Sentence-BERT: one model reads each text of an example alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.inference.nearest import DISTANCE_ORDERS
from lmkit.kernels.devices import to_device
from lmkit.models.bundle import Bundle
from lmkit.models.family import PROJECTIONS
from lmkit.models.model import Model
from lmkit.nn.packed import pooled, starts_of
from lmkit.options import option
from lmkit.progress import log
from lmkit.readers.records import Labelled
from lmkit.registry import register_task
from lmkit.tasks.base import report_cut
from lmkit.tasks.labelled import (
    LabelledSchema,
    gold_labels,
    label_names,
    label_numbers,
    texts_of,
    values_of,
)
from lmkit.tasks.lengths import LengthOptions, cut_to_fit
from lmkit.tasks.prompts import with_prompt
from lmkit.tasks.roles import Prediction, Supervised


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


_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def side_prompt(bundle: Bundle, side: str) -> str | None:
    """The model's own prompt for a `query` or a `document`."""
    own = bundle.trained_for.fitted.get("prompts", {})
    return next((own[name] for name in _PROMPT_NAMES[side] if name in own), None)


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
    """How many tokens at the start of an input are left out of the pooling."""
    if not (bundle.trained_for.fitted.get("skips_prompt") and prompt):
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
        values_of(columns)
    except LmkitError:
        return False
    return True


@register_task("embedding")
class Embedding(Supervised):
    Options, PredictOptions = EmbeddingOptions, PromptOptions
    schema = LabelledSchema(triplets=True)
    criteria = ("cosine", "cross-entropy", "triplet", "in-batch")
    fits_any_model = True
    inherited_options = ("pooling", "normalize", "max_positions", "similarity")
    kept_settings = frozenset({"prompt", "prompts", "skips_prompt", "dimensions", "cuts_start"})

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
        trained_for = self.bundle.trained_for
        trained_for.labels = (
            label_names(train, trained_for.labels) if self.criterion == "cross-entropy" else []
        )
        if trained_for.labels and set(self._projection.values()) - {self.bundle.config.width}:
            raise LmkitError(
                "this model projects its vectors to another size, and so trains on scored pairs "
                "or on triplets, but not on labelled pairs"
            )
        self._require_fitting_similarity()
        if self.criterion == "cosine":
            values = values_of(train)
            # Not from the lowest score that occurs, which may be that of a pair that is alike.
            lowest, highest = min(float(values.min()), 0.0), max(float(values.max()), 1.0)
            trained_for.fitted |= {"lowest": lowest, "range": highest - lowest}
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
        labels = self.bundle.trained_for.labels
        return self._projection | ({"pair": len(labels)} if labels else {})

    @property
    def _projection(self) -> dict[str, int]:
        heads = self.bundle.trained_for.heads
        return {name: heads[name] for name in PROJECTIONS if name in heads}

    def validation_metrics(self) -> tuple[str, ...]:
        fitting = {"cosine": ("spearman", "pearson"), "cross-entropy": ("accuracy",)}
        return fitting.get(self.criterion, ())

    @cached_property
    def _prompt(self) -> str:
        fitted, asked = self.bundle.trained_for.fitted, self.asked or PromptOptions()
        if asked.prompt_name is None:
            return fitted.get("prompt", "") if asked.prompt is None else asked.prompt
        if asked.prompt is not None:
            raise LmkitError("give --prompt or --prompt-name, not both")
        if asked.prompt_name not in (named := fitted.get("prompts", {})):
            raise LmkitError(f"--prompt-name: the model has {', '.join(named) or 'no prompts'}")
        return named[asked.prompt_name]

    def _prompts(self, count: int) -> list[str]:
        """For each text of an example. In training on matches, each side has its own."""
        sides = ["query", *["document"] * (count - 1)]
        is_sided = self.criterion in ("in-batch", "triplet")
        return [(is_sided and side_prompt(self.bundle, side)) or self._prompt for side in sides]

    def _vectors(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """(examples, texts, width)"""
        prompts = self._prompts(len(batch.tokens.lengths) // batch.size)
        skipped = [prompt_size(self.bundle, prompt) for prompt in prompts]
        vectors = sequence_vectors(states, batch, self.options.pooling, skipped)
        for name in self._projection:
            vectors = model.heads[name](vectors)
        vectors = F.normalize(vectors) if self.options.normalize else vectors
        # The head for labelled pairs reads whole vectors.
        is_whole = self.criterion == "cross-entropy"
        dimensions = None if is_whole else self.bundle.trained_for.fitted.get("dimensions")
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
        lengths = np.array([column.lengths for column in texts]) + overhead
        report_cut(lengths > limit, "texts", limit)

        def build(index: int, _: LazyRandom) -> Example:
            sequences = [
                family.frame(
                    self.tokenizer,
                    cut_to_fit([column[index]], limit - overhead, cuts_start=self.cuts_start)[0],
                )
                for column in texts
            ]
            return Example(sequences, labels[index] if labels else None)

        return Examples(lengths.clip(max=limit).sum(0), build)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        trained_for = self.bundle.trained_for
        if self.criterion == "in-batch" and len(texts_of(columns)) > 1:
            return self._inputs(columns, _identities(columns))
        if len(texts_of(columns)) != (3 if self.criterion == "triplet" else 2):
            raise LmkitError(
                "the validation data must have as many texts in a row as the training data"
            )
        if "range" in trained_for.fitted:
            shares = (values_of(columns) - trained_for.fitted["lowest"]) / trained_for.fitted[
                "range"
            ]
            return self._inputs(columns, shares.tolist())
        return self._inputs(
            columns, label_numbers(columns, trained_for.labels) if trained_for.labels else None
        )

    def shuffled_examples(self, columns: Columns) -> Examples | None:
        if self.validation_metrics():
            return None
        return self.examples({**columns, "text": columns["text"].shuffled()})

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
            return values, [[value] for value in values_of(columns).tolist()]
        names = self.bundle.trained_for.labels
        found = engine.outputs(self._inputs(columns), lambda *x: self.readout(*x).argmax(1))
        return [names[int(number)] for number in found], gold_labels(columns, names)
