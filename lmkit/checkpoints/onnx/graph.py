"""An encoder with its head or its pooling, on the padded tensors that an ONNX graph takes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.checkpoints.hf.exporting import reads_both_orders, with_final_outputs
from lmkit.errors import LmkitError
from lmkit.models.building import model_from_weights
from lmkit.models.bundle import Bundle
from lmkit.models.heads import PROJECTIONS
from lmkit.nn.attention import PaddedAttention
from lmkit.nn.packed import PackedTokens
from lmkit.registry import tasks
from lmkit.tasks.finetuning.embedding import EmbeddingState


class PaddedEncoder(nn.Module):
    """Its inputs and outputs have the names that Hugging Face's Optimum gives them."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        if reason := _obstacle(bundle):
            raise LmkitError(f"--to onnx cannot write this model: {reason}")
        self._bundle, self._task = bundle, bundle.metadata.task
        heads = bundle.metadata.heads
        self.model = model_from_weights(with_final_outputs(bundle), bundle.config, heads)
        self.has_choices = self._task == "multiple-choice"
        """Its inputs are (batch, choices, length)."""
        self.input_names = ["input_ids", "attention_mask"]
        self.input_names += ["token_type_ids"] * (bundle.config.segments > 1)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        ids, mask = input_ids.flatten(0, -2), attention_mask.flatten(0, -2)
        segments = torch.zeros_like(ids) if token_type_ids is None else token_type_ids
        positions = torch.arange(ids.size(1)).expand_as(ids)
        # The plan alone knows the sequences' lengths.
        tokens = PackedTokens(ids.flatten(), positions.flatten(), segments.flatten(), np.zeros(0))
        states = self.model.run(tokens, PaddedAttention(mask, self.model.config.causal))
        outputs = self.outputs(states.unflatten(0, ids.shape), mask)
        return (
            {"logits": outputs["logits"].view(input_ids.shape[:2])} if self.has_choices else outputs
        )

    def outputs(self, states: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """From the states of (batch, length, width)."""
        heads, options = self.model.heads, self._bundle.metadata.options

        def for_each_token(head: nn.Module) -> Tensor:
            return head(states.flatten(0, 1)).unflatten(0, mask.shape)

        if self._task == "embedding":
            vectors = self._pooled(states, mask, options.get("pooling", "mean"))
            for name in filter(heads.__contains__, PROJECTIONS):
                vectors = heads[name](vectors)
            vectors = F.normalize(vectors) if options.get("normalize") else vectors
            size = EmbeddingState.of(self._bundle).dimensions
            return {"last_hidden_state": states, "sentence_embedding": vectors[:, :size]}
        if "probe" in heads:
            return {
                "logits": heads["probe"](
                    F.normalize(self._pooled(states, mask, options["pooling"]))
                )
            }
        if "classifier" in heads and self._bundle.family.pools_every_token:
            return {"logits": heads["classifier"](self._pooled(states, mask, "mean"))}
        if "classifier" in heads:
            return {
                "logits": heads["classifier"](self.model.pooler(self._pooled(states, mask, "cls")))
            }
        if "tagger" in heads:
            return {"logits": for_each_token(heads["tagger"])}
        if "span" in heads:
            starts, ends = for_each_token(heads["span"]).unbind(2)
            return {"start_logits": starts, "end_logits": ends}
        if "vocabulary" in heads:
            head = self.model.vocabulary_head
            return {
                "logits": F.linear(
                    for_each_token(head.transform), self.model.output_embedding, head.bias
                )
            }
        return {"last_hidden_state": states}

    def _pooled(self, states: Tensor, mask: Tensor, how: str) -> Tensor:
        is_real = (mask > 0)[..., None]
        if how == "mean":
            return states.masked_fill(~is_real, 0).sum(1) / is_real.sum(1)
        if how == "max":
            return states.masked_fill(~is_real, -torch.inf).amax(1)
        if not self.model.config.causal:
            return states[:, 0]
        return states.gather(1, (is_real.sum(1, keepdim=True) - 1).expand(-1, -1, states.size(2)))[
            :, 0
        ]


def _obstacle(bundle: Bundle) -> str | None:
    metadata = bundle.metadata
    is_built_in = tasks[metadata.task or bundle.family.objective].__module__.startswith("lmkit.")
    obstacles = {
        "it is for encoders, such as BERT; use --to hf": not bundle.family.is_encoder,
        "it is for models that label or embed text, and this one writes": metadata.generation,
        f"lmkit does not know how --task {metadata.task} reads its head": not is_built_in,
        "it has a BiLSTM": "bilstm" in metadata.heads,
        "it has a convolution": getattr(bundle.config, "convolution", 0),
        "it reads pairs in both orders; fine-tune with --no-symmetric": reads_both_orders(bundle),
        "its pooling leaves out a prompt": EmbeddingState.of(bundle).skips_prompt,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)
