"""BERT's masking and BART's noising functions. None of them knows about a model."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator


def units_of(starts_word: np.ndarray) -> np.ndarray:
    """Where each word starts, and where the last one ends."""
    return np.concatenate([[0], np.flatnonzero(starts_word[1:]) + 1, [len(starts_word)]])


def choose_for_masking(
    candidates: np.ndarray,
    budget: int,
    starts_word: np.ndarray | None,
    rng: Generator,
    longest_run: int = 1,
) -> np.ndarray:
    """BERT's choice of `budget` positions; by whole words if it is told where they start.

    With a `longest_run`, it is ALBERT's: runs of n units, drawn in proportion to 1 / n.
    """
    if (starts_word is not None or longest_run > 1) and len(candidates):
        after_gap = np.diff(candidates, prepend=-2) > 1
        opens = np.ones_like(after_gap) if starts_word is None else starts_word[candidates]
        edges = units_of(opens | after_gap).tolist()
        order = rng.permutation(len(edges) - 1).tolist()
        chosen: dict[int, None] = {}
        for word, run in zip(order, _run_lengths(len(order), longest_run, rng), strict=True):
            for last in range(min(word + run, len(order)), word, -1):
                span = range(edges[word], edges[last])
                is_whole = candidates[span[-1]] - candidates[span[0]] < len(span)
                fits = len(chosen) + len(span) <= budget
                if is_whole and fits and chosen.keys().isdisjoint(span):
                    chosen |= dict.fromkeys(span)
                    break
            if len(chosen) == budget:
                break
        # Where every word is over the budget, pieces are better than no target at all.
        if chosen:
            return candidates[list(chosen)]
    return rng.permutation(candidates)[:budget]


def _run_lengths(count: int, longest: int, rng: Generator) -> list[int]:
    if longest == 1:
        return [1] * count
    lengths = np.arange(1, longest + 1)
    return rng.choice(lengths, count, p=(1 / lengths) / (1 / lengths).sum()).tolist()


def substitutes(
    ids: np.ndarray, mask: int, ordinary: np.ndarray, keep: float, random: float, rng: Generator
) -> np.ndarray:
    """What stands in for each chosen token: itself, a random token, or else the mask."""
    draws, picks = rng.random((2, len(ids)))
    others = ordinary[(picks * len(ordinary)).astype(int)]
    return np.where(draws < keep, ids, np.where(draws < keep + random, others, mask))


@dataclass(frozen=True)
class Noised:
    """BART's encoder input, as the clean position that each token came from, or MASK."""

    MASK = -1

    origins: np.ndarray

    @classmethod
    def clean(cls, length: int) -> Self:
        return cls(np.arange(length))

    def permute(self, breaks: np.ndarray, rng: Generator) -> "Noised":
        """Shuffle the sentences, given where all but the first start."""
        edges = [0, *breaks.tolist(), len(self.origins)]
        order = rng.permutation(len(edges) - 1).tolist()
        return Noised(np.concatenate([self.origins[edges[i] : edges[i + 1]] for i in order]))

    def rotate(self, rng: Generator) -> "Noised":
        return Noised(np.roll(self.origins, -rng.integers(max(len(self.origins), 1))))

    def mask(self, fraction: float, starts_word: np.ndarray, rng: Generator) -> "Noised":
        """Each chosen unit becomes one mask."""
        edges, chosen = self._choose(fraction, starts_word, rng)
        return self._replace(edges, removed=chosen, masked=chosen)

    def delete(self, fraction: float, starts_word: np.ndarray, rng: Generator) -> "Noised":
        edges, chosen = self._choose(fraction, starts_word, rng)
        return self._replace(edges, removed=chosen, masked=np.zeros_like(chosen))

    def infill(
        self, fraction: float, mean: float, starts_word: np.ndarray, rng: Generator
    ) -> "Noised":
        """Each span of units becomes one mask. Spans that overlap merge; an empty one inserts."""
        edges = self._units(starts_word)
        count = len(edges) - 1
        lengths = span_lengths(_budget(fraction, count), mean, rng)
        spans = lengths[lengths > 0]
        starts = rng.permutation(count)[: len(spans)]
        reach = np.zeros(count, int)
        reach[starts] = starts + spans
        reach = np.maximum.accumulate(reach)
        units = np.arange(count)
        removed = reach > units
        inside_earlier_span = np.concatenate([[0], reach])[:count] > units
        kept = self._replace(edges, removed, removed & ~inside_earlier_span).origins
        places = rng.integers(len(kept) + 1, size=len(lengths) - len(spans))
        return Noised(np.insert(kept, places, self.MASK))

    def _units(self, starts_word: np.ndarray) -> np.ndarray:
        """The edges of words, where a mask counts as one. `starts_word` is of the clean text."""
        if not len(self.origins):
            return np.zeros(1, int)
        masks = self.origins == self.MASK
        return units_of(starts_word[self.origins] | masks | np.roll(masks, 1))

    def _choose(
        self, fraction: float, starts_word: np.ndarray, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        edges = self._units(starts_word)
        count = len(edges) - 1
        return edges, rng.permutation(count) < _budget(fraction, count)

    def _replace(self, edges: np.ndarray, removed: np.ndarray, masked: np.ndarray) -> "Noised":
        origins = self.origins.copy()
        kept = np.repeat(~removed, np.diff(edges))
        origins[edges[:-1][masked]] = self.MASK
        kept[edges[:-1][masked]] = True
        return Noised(origins[kept])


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
