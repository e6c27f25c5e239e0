"""`Pretraining`, the base of every objective. One stored corpus serves them all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Example, Examples, Sequence
from lmkit.data.sizes import sizes_of
from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.models.family import Template
from lmkit.options import option
from lmkit.registry import tasks
from lmkit.tasks.base import Task
from lmkit.tasks.schema import CorpusSchema

_SHORT_PHASE, _SHORT_LENGTH = 0.9, 128


@dataclass(frozen=True)
class SampleOptions:
    """Objective"""

    tokens_per_sample: int | None = option(
        None,
        "Longest example. Default: 512, but 128 for the first 90% of BERT's updates.",
        minimum=8,
    )


class Pretraining(Task):
    """An objective. A subclass supplies `examples`, usually by way of `per_chunk`."""

    Options: ClassVar[type] = SampleOptions
    schema = CorpusSchema()
    needs_decoder: ClassVar[bool] = False
    starts_short: ClassVar[bool] = False
    """It has a first phase of short examples, with a family that does."""

    fast_options: ClassVar[dict[str, Any]] = {}
    """Those of its options that --fast sets."""

    @property
    def dropout_until(self) -> float:
        """The fraction of all updates that have dropout."""
        return 1.0

    @property
    def length(self) -> int:
        return self.length_limit(self.options.tokens_per_sample, "--tokens-per-sample", 512)

    @property
    def phases(self) -> tuple[float, ...]:
        """The fraction of all updates after which each phase ends."""
        is_free = not self.options.tokens_per_sample and self.length > _SHORT_LENGTH
        in_two = self.starts_short and self.bundle.family.has_short_first_phase and is_free
        return (_SHORT_PHASE, 1.0) if in_two else (1.0,)

    def length_in(self, phase: int) -> int:
        return self.length if phase == len(self.phases) - 1 else _SHORT_LENGTH

    @classmethod
    def obstacle(cls, bundle: Bundle) -> str | None:
        """What this task needs of a model, if the model lacks it."""
        if cls.needs_decoder:
            return None if bundle.config.decoder_layers else "an encoder and a decoder, as BART has"
        return (
            None
            if bundle.family.is_encoder
            else "one bidirectional stack, as BERT and RoBERTa have"
        )

    def refuse_unfit_model(self) -> None:
        if needed := self.obstacle(self.bundle):
            kinds = tasks.entries().items()
            fitting = [
                name
                for name, kind in kinds
                if issubclass(kind, Pretraining) and not kind.obstacle(self.bundle)
            ]
            raise LmkitError(
                f"--task {self.name} needs {needed}; a model of the family "
                f"{self.bundle.config.family} can pre-train with: {', '.join(fitting)}"
            )

    def prepare(self, train: Columns) -> None:
        self.refuse_unfit_model()
        self.draft.require_roles(*self.bundle.family.template_roles, "mask")
        self.draft.reconfigure(causal=False)

    @cached_property
    def template(self) -> Template:
        return self.bundle.family.template(self.tokenizer)

    def framed(self, text: np.ndarray) -> np.ndarray:
        """A text's tokens between the model's special tokens."""
        return self.template.fill([text])

    def per_chunk(
        self, columns: Columns, build: Callable[[Corpus, int, int, Generator], Sequence]
    ) -> Examples:
        """An example for each run of whole sentences that fits between its special tokens."""
        corpus = Corpus(columns)
        overhead = self.template.overhead(1)
        edges = corpus.chunks(self.length - overhead)
        return Examples(
            sizes_of(len(edges) - 1, lambda n: edges[n + 1] - edges[n] + overhead, self.length),
            lambda index, rng: Example([build(corpus, edges[index], edges[index + 1], rng())]),
        )


def mask_prob_option(default: float) -> Any:
    return option(default, "Share of the text to hide.", aliases=("--mask",), minimum=0, maximum=1)


def random_token_option(default: float) -> Any:
    text = "Share of masks that a random token replaces."
    return option(default, text, aliases=("--mask-random",), minimum=0, maximum=1)


def phase_ends(task: Task) -> tuple[float, ...]:
    """The `phases` of any task. Fine-tuning has one."""
    return task.phases if isinstance(task, Pretraining) else (1.0,)
