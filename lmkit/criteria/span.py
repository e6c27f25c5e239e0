"""The loss for answer spans: the mean of the start's and the end's cross-entropy."""

from torch import Tensor

from lmkit.criteria.base import Loss, Outputs, label_loss
from lmkit.data.examples import Batch
from lmkit.registry import register_criterion


@register_criterion("span")
class Span(Loss):
    """The readout has a row for each start and each end, with minus infinity for padding."""

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"nll_loss": len(batch.labels)}

    def term_sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"nll_loss": label_loss(outputs.answers, batch.labels)}
