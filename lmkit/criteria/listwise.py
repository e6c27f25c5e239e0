"""The listwise loss of ranking (ListNet): a softmax over each query's documents."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkit.criteria.base import Criterion
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.registry import register_criterion


@register_criterion("listwise")
class Listwise(Criterion):
    """The readout has a logit for each document, and the labels have its share of the relevance."""

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"nll_loss": batch.size}

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = self.readout(model, states, batch).float()
        by_query = list(logits.split(batch.text_counts.tolist()))
        padded = pad_sequence(by_query, batch_first=True, padding_value=-torch.inf)
        return {"nll_loss": padded.logsumexp(1).sum() - (batch.labels * logits).sum()}
