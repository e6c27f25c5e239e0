"""Predict some tokens one after another in a random order, from BART's comparison (after XLNet)."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Sequence, with_queries
from lmkit.registry import register_task
from lmkit.tasks.pretraining import ChunkObjective, SampleOptions, share_to_hide


@dataclass(frozen=True)
class PermutedLmOptions(SampleOptions):
    """Objective"""

    mask_prob: float = share_to_hide(1 / 6)


@register_task("permuted-lm")
class PermutedLm(ChunkObjective):
    Options = PermutedLmOptions

    def noised(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        ids = self.framed(corpus.text(start, end))
        count = max(round(self.options.mask_prob * (end - start)), 1)
        asked = len(self._template.opening) + rng.permutation(end - start)[:count]
        ranks = np.zeros_like(ids)
        ranks[asked] = 1 + np.arange(count)
        return with_queries(ids, ranks, asked, self.tokenizer["mask"])
