"""ELECTRA's loss (Clark et al., 2020), with DeBERTa v3's way of sharing the token vectors."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.criteria.base import Criterion, token_losses
from lmkit.data.examples import Batch
from lmkit.models.model import Model
from lmkit.nn.attention import PackedAttention
from lmkit.options import option
from lmkit.registry import register_criterion
from lmkit.runtime.devices import in_fp32, traits_of


@dataclass(frozen=True)
class DetectionOptions:
    """Loss"""

    detection_weight: float = option(
        50.0, "Of the detector's loss; the generator's is 1.", minimum=0
    )


@register_criterion("replaced-token-detection")
class Detection(Criterion):
    """A generator fills the masks by sampling, and the model tells which tokens are new."""

    Options = DetectionOptions

    @property
    def weights(self) -> dict[str, float]:
        return {"mlm_loss": 1.0, "detection_loss": self.options.detection_weight}

    def counts(self, batch: Batch) -> dict[str, int]:
        token_terms = dict.fromkeys(
            ["detection_loss", "detection_accuracy", "replaced"], len(batch.tokens.ids)
        )
        return dict.fromkeys(["mlm_loss", "nll_loss"], len(batch.targets)) | token_terms

    def hidden_states(self, model: Model, batch: Batch) -> Tensor:
        return model.heads["generator"](batch.tokens)

    def __call__(self, model: Model, states: Tensor, batch: Batch) -> dict[str, Tensor]:
        heads, rows = dict[str, Any](model.heads.items()), batch.target_rows
        generator, detector = heads["generator"], heads["detector"]
        mlm_loss, _ = token_losses(generator, states, batch)
        drawn = _sampled(generator, states.index_select(0, rows))
        ids = batch.tokens.ids.index_copy(0, rows, drawn)
        is_replaced = ids != ids.index_copy(0, rows, batch.targets)
        # The two losses pull token vectors in opposite ways, so this one moves only the offsets.
        vectors = generator.embedding(ids).detach() + detector["offsets"](ids)
        states = model.stack(vectors, batch.tokens, PackedAttention(batch.tokens, False))
        with in_fp32(states.device):
            logits = detector["output"](detector["dense"](states.float()))[:, 0]
        return {
            "mlm_loss": mlm_loss,
            "nll_loss": mlm_loss,
            "detection_loss": F.binary_cross_entropy_with_logits(
                logits, is_replaced.float(), reduction="sum"
            ),
            "detection_accuracy": 100.0 * ((logits > 0) == is_replaced).sum(),
            "replaced": 100.0 * is_replaced.sum(),
        }


@torch.no_grad()
def _sampled(generator: Model, states: Tensor) -> Tensor:
    """A token for each state. Unlike `multinomial`, it never waits for the device."""
    size, drawn = generator.config.vocab_size, []
    for part in states.split(max(traits_of(states.device).logits_per_chunk // size, 1)):
        totals = generator.logits(part).softmax(1).cumsum(1)
        drawn.append(torch.searchsorted(totals, torch.rand_like(totals[:, :1]) * totals[:, -1:]))
    return torch.cat(drawn)[:, 0].clamp(max=size - 1)
