"""The contrastive loss with in-batch negatives (InfoNCE)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import JointCriterion, label_loss
from lmkit.data.examples import Batch
from lmkit.options import option
from lmkit.registry import register_criterion
from lmkit.runtime.devices import in_fp32


@dataclass(frozen=True)
class InBatchOptions:
    """Loss"""

    similarity_scale: float = option(20.0, "Multiplies the cosines of in-batch.", minimum=1e-6)


@register_criterion("in-batch")
class InBatch(JointCriterion):
    """Each anchor has to pick its own positive from among all the update's texts.

    The readout is (examples, 2 or 3, width). The labels are equal for equal texts.
    """

    Options = InBatchOptions

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"nll_loss": batch.size}

    def of_rows(self, outputs: Tensor, labels: Tensor, rows: slice) -> dict[str, Tensor]:
        vectors, texts = F.normalize(outputs.float(), dim=2), labels.view(len(outputs), -1)
        anchors, positives, offered = texts[:, 0], texts[:, 1], texts[:, 1:].T.flatten()
        own = torch.arange(len(outputs), device=vectors.device)[rows]
        with in_fp32(vectors.device):
            cosines = vectors[rows, 0] @ vectors[:, 1:].transpose(0, 1).flatten(0, 1).T
        # A text is no negative if it is the anchor, or a positive of that anchor in any row.
        stride = texts.max() + 1
        matches = (anchors * stride + positives).sort().values
        asked = anchors[rows, None] * stride + offered
        is_match = matches[torch.searchsorted(matches, asked).clamp(max=len(matches) - 1)] == asked
        is_other = own[:, None] != torch.arange(len(offered), device=own.device)
        is_false = (is_match | (anchors[rows, None] == offered)) & is_other
        logits = (self.options.similarity_scale * cosines).masked_fill(is_false, -torch.inf)
        return {"nll_loss": label_loss(logits, own)}
