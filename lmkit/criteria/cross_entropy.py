"""Cross-entropies: on a batch's labels, on its tokens, or on both."""

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import Criterion, label_loss, token_losses
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_criterion


@register_criterion("cross-entropy", "sentence-prediction")
class CrossEntropy(Criterion):
    """Cross-entropy on a batch's labels, or on its tokens if it has no labels."""

    takes_class_weights = True

    @property
    def smoothing(self) -> float:
        return getattr(self.options, "label_smoothing", 0.0)

    @property
    def weights(self) -> dict[str, float]:
        if self.class_weights:
            return {"weighted_loss": 1.0}
        return {"smoothed_loss" if self.smoothing else "nll_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = dict.fromkeys(["nll_loss", *self.weights], len(batch.labels) or len(batch.targets))
        if batch.masked is not None:
            counts["hidden_nll_loss"] = batch.masked_count
        return counts

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        if batch.is_labelled:
            logits = self.readout(model, states, batch)
            weights = self.class_weights_on(logits.device)
            loss = label_loss(logits, batch.labels, self.smoothing, weights)
            terms = {"nll_loss": label_loss(logits, batch.labels)}
        else:
            loss, each = token_losses(model, states, batch, self.smoothing)
            terms = {"nll_loss": each.sum()}
            if batch.masked is not None:
                terms["hidden_nll_loss"] = (each * batch.masked).sum()
        return terms | dict.fromkeys(self.weights, loss)


@dataclass(frozen=True)
class SmoothingOptions:
    """Loss"""

    label_smoothing: float = option(
        0.1, "Share of each target that is spread over all outputs.", minimum=0, maximum=1
    )


@register_criterion("label-smoothed-cross-entropy")
class LabelSmoothedCrossEntropy(CrossEntropy):
    Options = SmoothingOptions


@register_criterion("binary-cross-entropy")
class BinaryCrossEntropy(Criterion):
    """Cross-entropy on a yes or a no for each label of each example."""

    takes_class_weights = True

    @property
    def weights(self) -> dict[str, float]:
        return {"weighted_loss" if self.class_weights else "nll_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(["nll_loss", *self.weights], len(batch.labels))

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = self.readout(model, states, batch).float()
        loss = partial(
            F.binary_cross_entropy_with_logits,
            logits,
            batch.labels.float().view_as(logits),
            reduction="sum",
        )
        weights = self.class_weights_on(logits.device)
        return {"nll_loss": loss()} | (
            {} if weights is None else {"weighted_loss": loss(pos_weight=weights)}
        )


@register_criterion("span")
class Span(CrossEntropy):
    """Cross-entropy on an answer's start and end. The readout has a row of logits for each."""
