"""Losses on values and on sentence vectors. Each has one term, averaged over examples."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import Criterion
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_criterion


class _PerExample(Criterion):
    term: ClassVar[str]

    @property
    def weights(self) -> dict[str, float]:
        return {self.term: 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {self.term: batch.size}

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {
            self.term: self.losses(self.readout(model, states, batch).float(), batch.labels).sum()
        }


@register_criterion("mse")
class MeanSquaredError(_PerExample):
    term = "mse_loss"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square()


@register_criterion("cosine")
class Cosine(_PerExample):
    """The squared error of a pair's cosine. The readout is (examples, 2, width)."""

    term = "cosine_loss"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (F.cosine_similarity(outputs[:, 0], outputs[:, 1]) - labels).square()


@dataclass(frozen=True)
class TripletOptions:
    """Loss"""

    margin: float = option(1.0, "How much nearer a triplet's positive has to be.", minimum=1e-6)


@register_criterion("triplet")
class Triplet(_PerExample):
    """The triplet margin loss. The readout has an anchor, a positive and a negative a row."""

    Options = TripletOptions
    term = "triplet_loss"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        anchor, positive, negative = outputs.unbind(1)
        margin = self.options.margin
        return F.triplet_margin_loss(anchor, positive, negative, margin, reduction="none")
