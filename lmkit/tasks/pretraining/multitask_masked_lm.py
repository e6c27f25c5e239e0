"""Masked LM under a randomly chosen attention mask, from BART's comparison (after UniLM)."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Examples, Sequence
from lmkit.data.store import Columns
from lmkit.registry import register_task
from lmkit.tasks.pretraining.base import Pretraining
from lmkit.tasks.pretraining.masked_lm import MaskOptions, masked


@register_task("multitask-masked-lm")
class MultitaskMaskedLm(Pretraining):
    Options = MaskOptions

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self.per_chunk(columns, self._build)

    def _build(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        ids = self.framed(corpus.text(start, end))
        forward = np.arange(len(ids))
        unrestricted, prefix = np.zeros_like(forward), np.maximum(forward - len(ids) // 2 + 1, 0)
        orders = (forward, forward[::-1], unrestricted, unrestricted, prefix, prefix)
        ranks = orders[rng.integers(len(orders))]
        sequence = masked(Sequence(ids), self.tokenizer, self.options, rng)
        return replace(sequence, ranks=np.stack([ranks, ranks]), masked=None)
