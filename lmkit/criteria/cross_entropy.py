"""Cross-entropies: on a batch's labels, on its tokens, or on both."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import Loss, Outputs, label_loss, token_losses
from lmkit.data.examples import Batch
from lmkit.options import option
from lmkit.registry import register_criterion


@register_criterion("cross-entropy", "sentence-prediction")
class CrossEntropy(Loss):
    @property
    def smoothing(self) -> float:
        return getattr(self.options, "label_smoothing", 0.0)

    @property
    def weights(self) -> dict[str, float]:
        return {"smoothed_loss" if self.smoothing else "nll_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = dict.fromkeys(["nll_loss", *self.weights], len(batch.labels) or len(batch.targets))
        if batch.hidden is not None:
            counts["hidden_nll_loss"] = batch.hidden_count
        return counts

    def term_sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        if batch.is_labelled:
            loss = label_loss(outputs.answers, batch.labels, self.smoothing)
            terms = {"nll_loss": label_loss(outputs.answers, batch.labels)}
        else:
            loss, each = token_losses(outputs.model, outputs.states, batch, self.smoothing)
            terms = {"nll_loss": each.sum()}
            if batch.hidden is not None:
                terms["hidden_nll_loss"] = (each * batch.hidden).sum()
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
class BinaryCrossEntropy(Loss):
    """Each example has a yes or a no for each label."""

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"nll_loss": len(batch.labels)}

    def term_sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logits, truths = outputs.answers.float().flatten(), batch.labels.float()
        return {"nll_loss": F.binary_cross_entropy_with_logits(logits, truths, reduction="sum")}


@register_criterion("masked-lm")
class MaskedLm(Loss):
    """BERT's: the mean over chosen tokens, plus the mean over sentence pairs."""

    @property
    def weights(self) -> dict[str, float]:
        return {"mlm_loss": 1.0, "sentence_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = dict.fromkeys(["mlm_loss", "nll_loss"], len(batch.targets))
        counts["hidden_nll_loss"] = batch.hidden_count
        if len(batch.labels):
            counts |= dict.fromkeys(["sentence_loss", "sentence_accuracy"], batch.size)
        return counts

    def term_sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        loss, each = token_losses(outputs.model, outputs.states, batch)
        hidden = each if batch.hidden is None else each * batch.hidden
        terms = {"mlm_loss": loss, "nll_loss": loss, "hidden_nll_loss": hidden.sum()}
        if len(batch.labels):
            terms["sentence_loss"] = label_loss(outputs.answers, batch.labels)
            terms["sentence_accuracy"] = 100.0 * (outputs.answers.argmax(1) == batch.labels).sum()
        return terms


@register_criterion("span")
class Span(Loss):
    """The answers have a row for each start and each end, with minus infinity for padding."""

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"nll_loss": len(batch.labels)}

    def term_sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"nll_loss": label_loss(outputs.answers, batch.labels)}
