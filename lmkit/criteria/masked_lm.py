"""The masked-LM loss, with BERT's loss on sentence pairs."""

from torch import Tensor

from lmkit.criteria.base import Criterion, label_loss, token_losses
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.registry import register_criterion


@register_criterion("masked-lm")
class MaskedLmLoss(Criterion):
    """BERT's loss: the mean cross-entropy of the chosen tokens, plus that of sentence pairs."""

    @property
    def weights(self) -> dict[str, float]:
        return {"mlm_loss": 1.0, "sentence_loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = dict.fromkeys(["mlm_loss", "nll_loss"], len(batch.targets))
        counts["hidden_nll_loss"] = batch.masked_count
        if len(batch.labels):
            counts |= dict.fromkeys(["sentence_loss", "sentence_accuracy"], batch.size)
        return counts

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        loss, each = token_losses(model, states, batch)
        masked = each if batch.masked is None else each * batch.masked
        terms = {"mlm_loss": loss, "nll_loss": loss, "hidden_nll_loss": masked.sum()}
        if len(batch.labels):
            logits = self.readout(model, states, batch)
            terms["sentence_loss"] = label_loss(logits, batch.labels)
            terms["sentence_accuracy"] = 100.0 * (logits.argmax(1) == batch.labels).sum()
        return terms
