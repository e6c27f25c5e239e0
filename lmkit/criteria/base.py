"""`Criterion`, the base of every loss, and the cross-entropies that several of them use."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch
from lmkit.kernels.vocabulary_loss import vocabulary_loss
from lmkit.models.model import Model
from lmkit.options import NoOptions

Readout = Callable[[Model, Tensor, Batch], Tensor]
"""A task's way from the model's hidden states to what is compared with a batch's labels."""


class Criterion:
    """A loss: a weighted sum of named terms, each of which is a mean over a whole update.

    A subclass supplies `counts` and the call. A term that has no weight is only logged.
    """

    Options: ClassVar[type] = NoOptions
    fits: ClassVar[tuple[str, ...]] = ()
    """Tasks that it fits although they do not name it, as they cannot name a plug-in."""
    needs_vocabulary: ClassVar[bool] = False
    """It predicts tokens even in a task that predicts labels."""

    def __init__(self, options: Any, readout: Readout) -> None:
        self.options, self.readout = options, readout

    @property
    def weights(self) -> dict[str, float]:
        """Each term's weight in the loss."""
        return {"nll_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        """What each term's sum is divided by. It is known before the forward pass."""
        raise NotImplementedError

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Each term's sum over a batch. `self.readout` turns the `states` into logits or values."""
        raise NotImplementedError

    def hidden_states(self, model: Model, batch: Batch) -> Tensor:
        """The forward pass, whose result the call gets."""
        return model(batch.tokens, batch.source)


def token_losses(
    model: Model, states: Tensor, batch: Batch, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of a batch's token targets, and each one's unsmoothed loss."""
    head = model.vocabulary_head
    if len(batch.targets) < len(states):
        states = states.index_select(0, batch.target_rows)
    embedding = model.output_embedding
    return vocabulary_loss(head.transform(states), embedding, head.bias, batch.targets, smoothing)


def losses_by_sequence(model: Model, states: Tensor, batch: Batch) -> tuple[Tensor, ...]:
    return token_losses(model, states, batch)[1].split(batch.target_counts.tolist())


def label_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The summed cross-entropy of some labels."""
    return F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
