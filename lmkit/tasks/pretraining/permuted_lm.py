"""Predict some tokens one after another in a random order, from BART's comparison (after XLNet)."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Examples, Sequence, with_queries
from lmkit.data.store import Columns
from lmkit.registry import register_task
from lmkit.tasks.pretraining.base import Pretraining, SampleOptions, mask_prob_option


@dataclass(frozen=True)
class PermutedLmOptions(SampleOptions):
    """Objective"""

    mask_prob: float = mask_prob_option(1 / 6)


@register_task("permuted-lm")
class PermutedLm(Pretraining):
    Options = PermutedLmOptions

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self.per_chunk(columns, self._build)

    def _build(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        ids = self.framed(corpus.text(start, end))
        count = max(round(self.options.mask_prob * (end - start)), 1)
        asked = len(self.template.opening) + rng.permutation(end - start)[:count]
        ranks = np.zeros_like(ids)
        ranks[asked] = 1 + np.arange(count)
        return with_queries(ids, ranks, asked, self.tokenizer["mask"])
