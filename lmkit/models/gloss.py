"""First weights with which stage 1's new encoder hands BART a word-for-word translation.

BART has learned to mend damaged text, so it can make sentences of that gloss from the first update.
From random weights it gets noise of a kind that it never met, and learns to ignore its source.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.cooccurrence import alignment_counts
from lmkit.data.store import Ragged
from lmkit.tokenization.tokenizer import Tokenizer

_SPELLING_WEIGHT = 0.1
"""In aligned tokens. So the spelling decides only for what the pairs do not explain, as a name."""
_BRANCH_SCALE, _POSITION_SCALE = 0.05, 0.1


@torch.no_grad()
def start_as_gloss(model: Any, tokenizer: Tokenizer, sources: Ragged, targets: Ragged) -> None:
    embedding, source_embedding = model.embedding.weight, model.source.embedding.weight
    counts = alignment_counts(sources, targets, (len(source_embedding), len(embedding)))
    sums = counts @ embedding + _SPELLING_WEIGHT * _vectors_of_spellings(tokenizer, embedding)
    source_embedding.copy_(sums / (counts @ torch.ones(len(embedding), 1) + _SPELLING_WEIGHT))

    # The blocks start near the identity, so that those vectors come through.
    stack = model.source.stack
    for block in stack.blocks:
        block.attention.output.weight.mul_(_BRANCH_SCALE)
        block.feed_forward.output.weight.mul_(_BRANCH_SCALE)
    for weight in stack.positions.parameters() if stack.positions else ():
        weight.mul_(_POSITION_SCALE)
    # BART adds its positions to them, which vectors longer than its own would drown.
    last_norm = stack.output_norm if model.config.pre_norm else stack.blocks[-1].feed_forward.norm
    last_norm.weight.fill_(embedding.square().mean().sqrt())


def _vectors_of_spellings(tokenizer: Tokenizer, embedding: Tensor) -> Tensor:
    """For each source token, the mean vector of the model's own pieces for the same string."""
    source = tokenizer.for_sources
    pieces = tokenizer.encode([x.decode(errors="replace") for x in source.spellings(len(source))])
    for role in source.ids.keys() & tokenizer.ids.keys():
        pieces[source[role]] = [tokenizer[role]]
    bags = Ragged.of(pieces, int)
    return F.embedding_bag(
        torch.from_numpy(bags.values), embedding, torch.from_numpy(bags.offsets[:-1])
    )
