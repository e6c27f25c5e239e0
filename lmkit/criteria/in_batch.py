"""The contrastive loss with in-batch negatives (InfoNCE)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import Criterion, label_loss
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_criterion
from lmkit.runtime.devices import in_fp32


@dataclass(frozen=True)
class InBatchOptions:
    """Loss"""

    similarity_scale: float = option(20.0, "Multiplies the cosines of in-batch.", minimum=1e-6)


@register_criterion("in-batch")
class InBatch(Criterion):
    """Each anchor has to pick its own positive from among all the batch's texts.

    The readout is (examples, 2 or 3, width). The labels are equal for equal texts.
    """

    Options = InBatchOptions

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"nll_loss": batch.size}

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        vectors = F.normalize(self.readout(model, states, batch).float(), dim=2)
        texts = batch.labels.view(batch.size, -1)
        anchors, positives, offered = texts[:, 0], texts[:, 1], texts[:, 1:].T.flatten()
        own = torch.arange(batch.size, device=vectors.device)
        with in_fp32(vectors.device):
            cosines = vectors[:, 0] @ vectors[:, 1:].transpose(0, 1).flatten(0, 1).T
            # A text is no negative if it is the anchor, or a positive of that anchor in any row.
            matches = (anchors[:, None] == anchors).float() @ (
                positives[:, None] == offered
            ).float()
        is_other = own[:, None] != torch.arange(len(offered), device=own.device)
        is_false = ((matches > 0) | (anchors[:, None] == offered)) & is_other
        logits = (self.options.similarity_scale * cosines).masked_fill(is_false, -torch.inf)
        return {"nll_loss": label_loss(logits, own)}
