"""GPT's fine-tuning loss: the task's, plus a language model's on the same inputs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import Criterion, label_loss
from lmkit.data.examples import Batch
from lmkit.kernels.vocabulary_loss import vocabulary_loss
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_criterion
from lmkit.runtime.devices import to_device


@dataclass(frozen=True)
class AuxiliaryOptions:
    """Loss"""

    lm_weight: float = option(0.5, "Weight of the auxiliary language-model loss.", minimum=0)


@register_criterion("auxiliary-lm")
class AuxiliaryLm(Criterion):
    """The task's loss plus a language model's, which is the mean of each sequence's mean."""

    Options = AuxiliaryOptions
    needs_vocabulary = takes_class_weights = True

    @property
    def weights(self) -> dict[str, float]:
        return {"task_loss": 1.0, "lm_loss": self.options.lm_weight}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = {"task_loss": len(batch.labels), "lm_loss": len(batch.tokens.lengths)}
        is_regression = batch.labels.is_floating_point()
        return counts if is_regression else counts | {"nll_loss": len(batch.labels)}

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        answers = self.readout(model, states, batch)
        if batch.labels.is_floating_point():
            terms = {"task_loss": F.mse_loss(answers.float(), batch.labels, reduction="sum")}
        else:
            terms = dict.fromkeys(["task_loss", "nll_loss"], label_loss(answers, batch.labels))
            if (by_class := self.class_weights_on(answers.device)) is not None:
                terms["task_loss"] = label_loss(answers, batch.labels, weights=by_class)
        targets = torch.from_numpy(batch.tokens.lengths - 1)
        weights = to_device((1 / targets).repeat_interleave(targets), states.device)
        rows = states.index_select(0, batch.target_rows)
        embedding = model.embedding.weight
        terms["lm_loss"], _ = vocabulary_loss(rows, embedding, None, batch.targets, weights=weights)
        return terms
