"""A loss that also draws a model's outputs towards a teacher's (Hinton et al., 2015)."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lmkit.criteria.base import Criterion, Readout
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.runtime.devices import in_fp32, traits_of

Gap = Callable[[Tensor, Tensor, float], Tensor]
"""From the student's answers, the teacher's and the temperature, to the sum of a loss."""


@dataclass(frozen=True)
class DistillationOptions:
    """Distillation"""

    teacher: str | None = option(
        None,
        "Also learn from the outputs of this model, which has the same tokenizer and task.",
        path="model",
    )
    teacher_weight: float = option(
        0.9, "Its share of the loss; the rest is the data's.", minimum=0, maximum=1
    )
    teacher_temperature: float = option(
        2.0, "Softens both models' probabilities.", minimum=0.01, maximum=100
    )


def among_choices(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    """The KL divergence. The factor keeps the gradient's size as the temperature changes."""
    # Padding is minus infinity on both sides.
    ours, theirs = ((x.clamp(min=-1e9) / temperature).log_softmax(1) for x in (ours, theirs))
    return temperature**2 * F.kl_div(ours, theirs, reduction="sum", log_target=True)


def for_each_label(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    yes_and_no = (F.pad(x.reshape(-1, 1), (0, 1)) for x in (ours, theirs))
    return among_choices(next(yes_and_no), next(yes_and_no), temperature)


def between_values(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    return (ours - theirs).square().sum()


class Distillation(Criterion):
    """A task's `own` criterion, mixed with the gap between the student and a teacher."""

    def __init__(
        self,
        options: DistillationOptions,
        own: Criterion,
        teacher: Model,
        teacher_readout: Readout | None,
        gap: Gap,
    ) -> None:
        """`teacher_readout` is in the student's units. It is None if they predict tokens."""
        super().__init__(options, own.readout)
        self._own, self._gap = own, gap
        self._teacher, self._teacher_readout = teacher, teacher_readout

    @property
    def weights(self) -> dict[str, float]:
        fraction = self.options.teacher_weight
        return {name: (1 - fraction) * x for name, x in self._own.weights.items()} | {
            "teacher_loss": fraction
        }

    def counts(self, batch: Batch) -> dict[str, int]:
        own = self._own.counts(batch)
        return own | {"teacher_loss": own[next(iter(self._own.weights))]}

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            taught = self._teacher(batch.tokens, batch.source)
        if self._teacher_readout is None:
            gap = self._over_tokens(model, states, taught, batch.target_rows)
            return self._own(model, states, batch) | {"teacher_loss": gap}
        ours = self.readout(model, states, batch)
        with torch.no_grad(), in_fp32(taught.device):
            theirs = self._teacher_readout(self._teacher, taught.float(), batch)
        gap = self._gap(ours.float(), theirs, self.options.teacher_temperature)
        # Both terms share the one readout, and so its dropout.
        (own := copy(self._own)).readout = lambda *_: ours
        return own(model, states, batch) | {"teacher_loss": gap}

    def _over_tokens(self, student: Model, ours: Tensor, theirs: Tensor, rows: Tensor) -> Tensor:
        """Each chunk's logits are made again in the backward pass, so that only one is held."""

        def gap(ours: Tensor, theirs: Tensor) -> Tensor:
            both = student.logits(ours), self._teacher.logits(theirs)
            # Either table may have rows beyond the tokenizer's.
            size = min(x.size(1) for x in both)
            return among_choices(
                both[0][:, :size], both[1][:, :size], self.options.teacher_temperature
            )

        size = max(traits_of(ours.device).logits_per_chunk // student.config.vocab_size, 1)
        chunks = zip(*(x.index_select(0, rows).split(size) for x in (ours, theirs)), strict=True)
        return torch.stack([checkpoint(gap, *each, use_reentrant=False) for each in chunks]).sum()
