"""`Criterion`, the base of every loss, and the cross-entropies that several of them use."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch
from lmkit.kernels.vocabulary_loss import vocabulary_loss
from lmkit.models.model import Model
from lmkit.options import NoOptions
from lmkit.runtime.devices import constant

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
    takes_class_weights: ClassVar[bool] = False
    class_weights: tuple[float, ...] = ()
    """If it takes them and the user gives them: one for each of the task's labels."""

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

    def class_weights_on(self, device: torch.device) -> Tensor | None:
        return constant(torch.tensor, device, self.class_weights) if self.class_weights else None

    def hidden_states(self, model: Model, batch: Batch) -> Tensor:
        """The forward pass, whose result the call gets."""
        return model(batch.tokens, batch.source)


class JointCriterion(Criterion):
    """A loss in which each example's part depends on the other examples of its update.

    A subclass supplies `counts` and `of_rows`. The trainer gives that the readouts of a whole
    update, however it was divided among micro-batches and workers.
    """

    def of_rows(self, outputs: Tensor, labels: Tensor, rows: slice) -> dict[str, Tensor]:
        """Each term's sum over these `rows`, from all the examples' readouts and labels."""
        raise NotImplementedError

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        return self.of_rows(self.readout(model, states, batch), batch.labels, slice(None))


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


def label_loss(
    logits: Tensor, labels: Tensor, smoothing: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy of some labels. With `weights`, each counts as its class does."""
    if weights is not None:
        each = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
        return (each * weights[labels]).sum()
    return F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
