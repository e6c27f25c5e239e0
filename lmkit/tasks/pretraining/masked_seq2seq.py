"""The decoder writes one span that the encoder cannot see, from BART's comparison (after MASS)."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Examples, Sequence, joined
from lmkit.data.store import Columns
from lmkit.registry import register_task
from lmkit.tasks.pretraining.base import Pretraining, SampleOptions, mask_prob_option


@dataclass(frozen=True)
class MaskedSeq2seqOptions(SampleOptions):
    """Objective"""

    mask_prob: float = mask_prob_option(0.5)


@register_task("masked-seq2seq")
class MaskedSeq2seq(Pretraining):
    Options = MaskedSeq2seqOptions
    needs_decoder = True

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self.per_chunk(columns, self._build)

    def _build(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        source = self.framed(corpus.text(start, end))
        count = max(round(self.options.mask_prob * (end - start)), 1)
        span = len(self.template.opening) + rng.integers(end - start - count + 1) + np.arange(count)
        targets = source[span]
        source[span] = self.tokenizer["mask"]
        # The decoder counts positions as the encoder does, which tells it where the span lies.
        ids = joined(self.bundle.family.decoder_input(self.tokenizer, source)[:1], targets[:-1])
        return Sequence(ids, targets=targets, positions=span, source=source)
