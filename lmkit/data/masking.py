"""BERT's masking: which tokens to predict, and what to show in their place."""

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
