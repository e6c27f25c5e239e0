"""The decoder writes one span that the encoder cannot see, from BART's comparison (after MASS)."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Sequence, joined
from lmkit.registry import register_task
from lmkit.tasks.pretraining import ChunkObjective, SampleOptions, share_to_hide


@dataclass(frozen=True)
class MaskedSeq2seqOptions(SampleOptions):
    """Objective"""

    mask_prob: float = share_to_hide(0.5)


@register_task("masked-seq2seq")
class MaskedSeq2seq(ChunkObjective):
    Options = MaskedSeq2seqOptions
    needs_decoder = True

    def noised(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        source = self.framed(corpus.text(start, end))
        count = max(round(self.options.mask_prob * (end - start)), 1)
        span = (
            len(self._template.opening) + rng.integers(end - start - count + 1) + np.arange(count)
        )
        targets = source[span]
        source[span] = self.tokenizer["mask"]
        # The decoder counts positions as the encoder does, which tells it where the span lies.
        ids = joined(self.bundle.family.decoder_input(self.tokenizer, source)[:1], targets[:-1])
        return Sequence(ids, targets=targets, positions=span, source=source)
