"""BART's objective: write the clean text, given a damaged copy."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Examples, Sequence, joined
from lmkit.data.noise import Noised, substitutes
from lmkit.data.store import Columns
from lmkit.generation.config import GenerationConfig
from lmkit.options import option
from lmkit.registry import register_task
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

    noise: tuple[Literal["mask", "delete", "infill", "permute", "rotate"], ...] = option(
        ("infill", "permute"), "Repeat it, or separate several by commas."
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


@register_task("denoising")
class Denoising(Pretraining, GenerativeTask):
    Options = DenoisingOptions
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
        return self.per_chunk(columns, self._build)

    def _build(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        text, tokenizer = corpus.text(start, end), self.tokenizer
        origins = self._noise(text, corpus.breaks(start, end) - start, rng).origins
        masks = np.flatnonzero(origins == Noised.MASK)
        source = text[origins]
        mask, fraction = tokenizer["mask"], self.options.random_token_prob
        source[masks] = substitutes(source[masks], mask, tokenizer.ordinary_ids, 0, fraction, rng)
        # Inserted masks can make the source longer than the text that it came from.
        if (excess := len(source) + self.template.overhead(1) - self.length) > 0:
            source = np.delete(source, masks[:excess])
        target = self.framed(text)
        masked = np.zeros(len(target), bool)
        within = masked[len(self.template.opening) :][: len(text)]
        within[:] = True
        within[origins[origins != Noised.MASK]] = False
        ids = self.bundle.family.decoder_input(tokenizer, target)
        return Sequence(ids, targets=target, masked=masked, source=self.framed(source))

    def _noise(self, text: np.ndarray, breaks: np.ndarray, rng: Generator) -> Noised:
        kinds, fraction = self.options.noise, self.options.mask_prob
        by_word = self.options.mask_whole_words
        starts_word = self.tokenizer.word_starts[text] if by_word else np.ones(len(text), bool)
        starts_word[0] = starts_word[breaks] = True
        noised = Noised.clean(len(text))
        if "permute" in kinds:
            noised = noised.permute(breaks, rng)
        if "delete" in kinds:
            noised = noised.delete(fraction, starts_word, rng)
        if "infill" in kinds:
            noised = noised.infill(fraction, self.options.poisson_lambda, starts_word, rng)
        if "mask" in kinds:
            noised = noised.mask(fraction, starts_word, rng)
        return noised.rotate(rng) if "rotate" in kinds else noised

    def encode_inputs(self, texts: list[str]) -> list[np.ndarray]:
        if not self.bundle.has_role("mask"):
            return super().encode_inputs(texts)
        return [joined(self.tokenizer.encode_with_masks(text)) for text in texts]

    def prompts(self, inputs: list[np.ndarray], config: GenerationConfig) -> Prompts:
        return self._as_seq2seq.prompts(inputs, config)

    def source_room(self) -> int:
        return self._as_seq2seq.source_room()

    def whole_room(self) -> int:
        return self._as_seq2seq.whole_room()

    def scored(self, inputs: list[np.ndarray], targets: list[np.ndarray] | None) -> Examples:
        return self._as_seq2seq.scored(inputs, targets)
