"""BART's objective: write the clean text, given a damaged copy."""

from dataclasses import dataclass, make_dataclass
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Examples, Sequence, joined
from lmkit.data.masking import substitutes
from lmkit.data.noise import MASK, NEW, Noise, NoisedText
from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.generation.config import GenerationConfig
from lmkit.options import NoOptions, option
from lmkit.registry import noises, register_task
from lmkit.tasks.finetuning.seq2seq import Seq2seq, Seq2seqOptions
from lmkit.tasks.generative import GenerativeTask, Prompts
from lmkit.tasks.pretraining.base import (
    Pretraining,
    SampleOptions,
    mask_prob_option,
    random_token_option,
)


@dataclass(frozen=True)
class DenoisingOptions(SampleOptions):
    """Objective"""

    noise: tuple[str, ...] = option(
        ("infill", "permute"),
        "mask, delete, infill, permute, rotate or a plug-in's. Separate several by commas.",
        splits=True,
    )
    mask_prob: float = mask_prob_option(0.3)
    poisson_lambda: float = option(
        3.0, "Mean length of an infilled span.", minimum=0.01, maximum=1000
    )
    mask_whole_words: bool = option(True, "Hide words, and not their pieces.")
    random_token_prob: float = random_token_option(0.0)
    dropout_until: float = option(
        0.9, "Share of all updates that have dropout.", minimum=0, maximum=1
    )


class _WithOptionsOfNoises:
    """`DenoisingOptions`, joined with those of the noises that are registered by now."""

    def __get__(self, task: Any, kind: type) -> type:
        groups = dict.fromkeys(noise.Options for noise in noises.entries().values())
        return _joined(*(group for group in groups if group is not NoOptions))


@cache
def _joined(*groups: type) -> type:
    title = {"__doc__": DenoisingOptions.__doc__}
    bases = (*groups, DenoisingOptions)
    return make_dataclass("DenoisingOptions", [], bases=bases, namespace=title, frozen=True)


@register_task("denoising")
class Denoising(Pretraining, GenerativeTask):
    Options: ClassVar[Any] = _WithOptionsOfNoises()
    needs_decoder = True

    @property
    def dropout_until(self) -> float:
        return self.options.dropout_until

    @property
    def _as_seq2seq(self) -> Seq2seq:
        return Seq2seq(Seq2seqOptions(), self.bundle)

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        self.bundle.metadata.generation |= self._as_seq2seq.conventions()

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        """The noises are looked up only here, so that a model loads without their plug-in."""
        kinds = dict.fromkeys(noises[name] for name in self.options.noise)
        chosen = [kind(self.options) for kind in sorted(kinds, key=lambda kind: kind.order)]
        return self.per_chunk(columns, partial(self._build, chosen))

    def _build(
        self, chosen: list[Noise], corpus: Corpus, start: int, end: int, rng: Generator
    ) -> Sequence:
        text, tokenizer = corpus.text(start, end), self.tokenizer
        noised = self._clean(text, corpus.breaks(start, end) - start)
        for noise in chosen:
            noised = noise(noised, rng)
            if not (isinstance(noised, NoisedText) and noised.fits(self.bundle.config.vocab_size)):
                raise LmkitError(
                    f"the noise {type(noise).__name__} has to return a NoisedText, with the ids of "
                    "the model's tokens or -1 for a mask"
                )
        source, masks = noised.ids.copy(), np.flatnonzero(noised.ids == MASK)
        mask, fraction = tokenizer["mask"], self.options.random_token_prob
        source[masks] = substitutes(source[masks], mask, tokenizer.ordinary_ids, 0, fraction, rng)
        # Inserted tokens can make the source longer than the text that it came from.
        room = self.length - self.template.overhead(1)
        if (excess := len(source) - room) > 0:
            source = np.delete(source, np.flatnonzero(noised.origins == NEW)[:excess])[:room]
        target = self.framed(text)
        masked = np.zeros(len(target), bool)
        within = masked[len(self.template.opening) :][: len(text)]
        within[:] = True
        within[noised.origins[noised.origins != NEW]] = False
        ids = self.bundle.family.decoder_input(tokenizer, target)
        return Sequence(ids, targets=target, masked=masked, source=self.framed(source))

    def _clean(self, text: np.ndarray, breaks: np.ndarray) -> NoisedText:
        by_word = self.options.mask_whole_words
        starts_word = self.tokenizer.word_starts[text] if by_word else np.ones(len(text), bool)
        starts_word[0] = starts_word[breaks] = True
        return NoisedText.clean(text.copy(), starts_word, breaks)

    def encode_inputs(self, texts: list[str]) -> list[np.ndarray]:
        if not self.bundle.has_role("mask"):
            return super().encode_inputs(texts)
        return list(map(joined, self.tokenizer.encode_with_masks(texts)))

    def prompts(self, inputs: list[np.ndarray], config: GenerationConfig) -> Prompts:
        return self._as_seq2seq.prompts(inputs, config)

    def source_room(self) -> int:
        return self._as_seq2seq.source_room()

    def whole_room(self) -> int:
        return self._as_seq2seq.whole_room()

    def scored(self, inputs: list[np.ndarray], targets: list[np.ndarray] | None) -> Examples:
        return self._as_seq2seq.scored(inputs, targets)
