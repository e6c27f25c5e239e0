"""BART's noises, and `Noise`, their base. None of them knows about a model."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import Generator

from lmkit.data.masking import units_of
from lmkit.options import NoOptions
from lmkit.registry import register_noise

MASK = -1
"""Stands for the mask token in `NoisedText.ids`."""
NEW = -1
"""The origin of a token that the clean text does not have."""


@dataclass(frozen=True)
class NoisedText:
    """A text on its way from clean to noised. Each method returns a changed copy."""

    ids: np.ndarray
    origins: np.ndarray
    """Each token's position in the clean text, or NEW."""
    clean_word_starts: np.ndarray
    clean_breaks: np.ndarray
    """Where the clean text's sentences start, but for the first."""

    @classmethod
    def clean(cls, ids: np.ndarray, word_starts: np.ndarray, breaks: np.ndarray) -> Self:
        return cls(ids, np.arange(len(ids)), word_starts, breaks)

    def __len__(self) -> int:
        return len(self.ids)

    def fits(self, vocabulary: int) -> bool:
        return self.ids.min(initial=0) >= MASK and self.ids.max(initial=0) < vocabulary

    def words(self) -> list[np.ndarray]:
        """The positions of each word's tokens."""
        return np.split(np.arange(len(self)), self.word_edges()[1:-1])

    def word_edges(self) -> np.ndarray:
        """Where each word starts, and where the last one ends. A new token counts as a word."""
        if not len(self):
            return np.zeros(1, int)
        is_new = self.origins == NEW
        return units_of(self.clean_word_starts[self.origins] | is_new | np.roll(is_new, 1))

    def sentences(self) -> list[np.ndarray]:
        """The positions of each sentence's tokens. A new token goes with the one before it."""
        old = np.flatnonzero(self.origins != NEW)
        numbers = self.clean_breaks.searchsorted(self.origins[old], "right")
        return np.split(np.arange(len(self)), old[1:][np.diff(numbers) != 0])

    def select(self, positions: np.ndarray) -> Self:
        """Only the tokens at these positions, in this order."""
        return replace(self, ids=self.ids[positions], origins=self.origins[positions])

    def replace(self, positions: np.ndarray, ids: Any = MASK) -> Self:
        """With other tokens, or else masks, at these positions."""
        changed = replace(self, ids=self.ids.copy(), origins=self.origins.copy())
        changed.ids[positions], changed.origins[positions] = ids, NEW
        return changed

    def insert(self, positions: np.ndarray, ids: Any = MASK) -> Self:
        """With more tokens, or else masks, before these positions."""
        origins = np.insert(self.origins, positions, NEW)
        return replace(self, ids=np.insert(self.ids, positions, ids), origins=origins)


class Noise:
    """One way to damage a text in `--task denoising`. A subclass supplies the call."""

    Options: ClassVar[type] = NoOptions
    """They join those of the task."""
    order: ClassVar[float] = 0
    """Noises are applied in this order, whichever order the user names them in."""

    def __init__(self, options: Any) -> None:
        """`options` has its own, and the task's, such as `mask_prob`."""
        self.options = options

    def __call__(self, text: NoisedText, rng: Generator) -> NoisedText:
        raise NotImplementedError


@register_noise("permute")
class PermuteSentences(Noise):
    order = 1

    def __call__(self, text: NoisedText, rng: Generator) -> NoisedText:
        sentences = text.sentences()
        return text.select(np.concatenate([sentences[n] for n in rng.permutation(len(sentences))]))


@register_noise("delete")
class DeleteWords(Noise):
    order = 2

    def __call__(self, text: NoisedText, rng: Generator) -> NoisedText:
        chosen = _choose_words(text, self.options.mask_prob, rng)
        return _without_words(text, removed=chosen, masked=np.zeros_like(chosen))


@register_noise("infill")
class InfillSpans(Noise):
    """Each span of words becomes one mask. Spans that overlap merge, and an empty one inserts."""

    order = 3

    def __call__(self, text: NoisedText, rng: Generator) -> NoisedText:
        count, options = len(text.word_edges()) - 1, self.options
        lengths = span_lengths(_budget(options.mask_prob, count), options.poisson_lambda, rng)
        spans = lengths[lengths > 0]
        starts = rng.permutation(count)[: len(spans)]
        reach = np.zeros(count, int)
        reach[starts] = starts + spans
        reach = np.maximum.accumulate(reach)
        words = np.arange(count)
        removed = reach > words
        inside_earlier_span = np.concatenate([[0], reach])[:count] > words
        kept = _without_words(text, removed, removed & ~inside_earlier_span)
        return kept.insert(rng.integers(len(kept) + 1, size=len(lengths) - len(spans)))


@register_noise("mask")
class MaskWords(Noise):
    order = 4

    def __call__(self, text: NoisedText, rng: Generator) -> NoisedText:
        chosen = _choose_words(text, self.options.mask_prob, rng)
        return _without_words(text, removed=chosen, masked=chosen)


@register_noise("rotate")
class RotateText(Noise):
    order = 5

    def __call__(self, text: NoisedText, rng: Generator) -> NoisedText:
        return text.select(np.roll(np.arange(len(text)), -rng.integers(max(len(text), 1))))


def _choose_words(text: NoisedText, fraction: float, rng: Generator) -> np.ndarray:
    count = len(text.word_edges()) - 1
    return rng.permutation(count) < _budget(fraction, count)


def _without_words(text: NoisedText, removed: np.ndarray, masked: np.ndarray) -> NoisedText:
    """Of the `removed` words, those that are `masked` leave one mask behind."""
    edges = text.word_edges()
    kept, masks = np.repeat(~removed, np.diff(edges)), edges[:-1][masked]
    kept[masks] = True
    return text.replace(masks).select(kept)


def _budget(fraction: float, count: int) -> int:
    # 0.07 * 100 is a little over 7 in binary, and must not round up to 8.
    return math.ceil(fraction * count - 1e-9)


def span_lengths(budget: int, mean: float, rng: Generator) -> np.ndarray:
    """Poisson lengths that sum to the budget; the last is shortened to fit."""
    lengths = np.zeros(0, int)
    while lengths.sum() < budget:
        lengths = np.concatenate([lengths, rng.poisson(mean, int(1.5 * budget / mean) + 4)])
    if budget:
        lengths = lengths[: lengths.cumsum().searchsorted(budget) + 1]
        lengths[-1] -= lengths.sum() - budget
    return lengths
