"""Pegasus (Zhang et al., 2020): a Transformer with its norms first, pre-trained to summarise."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.models.families.bart import OUTPUT_NORMS, BartLayout, OpensWithPadding
from lmkit.models.families.marian import MarianLayout, marian_sinusoids
from lmkit.models.family import Template
from lmkit.nn.config import ModelConfig
from lmkit.registry import register_family
from lmkit.tokenization.tokenizer import Tokenizer


class PegasusLayout(BartLayout):
    model_type, class_prefix, tokenizer_class = "pegasus", "Pegasus", "PegasusTokenizer"
    tasks, published_task = (), "seq2seq"
    defaults = replace(MarianLayout.defaults, family="pegasus", vocab_size=50265, pre_norm=True)
    modules = BartLayout.modules | OUTPUT_NORMS
    ignored_settings = (
        *("normalize_before", "add_final_layer_norm", "normalize_embedding"),
        *("static_position_embeddings", "extra_pos_embeddings"),
    )
    generation_defaults = {"eos_token_id": 1, "forced_eos_token_id": 1, "decoder_start_token_id": 0}

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        own = {"decoder_start_token_id": ids["pad"], "normalize_before": True}
        return super().exported_settings(config, ids) | own

    def exported_weights(
        self, weights: dict[str, Tensor], config: ModelConfig, ids: dict[str, int]
    ) -> dict[str, Tensor]:
        """transformers stores the sinusoids."""
        table = marian_sinusoids(config.width)(torch.arange(config.positions))
        return weights | {f"{stack}.positions.weight": table for stack in ("encoder", "stack")}


@register_family("pegasus")
class Pegasus(OpensWithPadding):
    hf_layouts = (PegasusLayout(),)

    def positions(self) -> nn.Module:
        return marian_sinusoids(self.config.width)

    def template(self, tokenizer: Tokenizer) -> Template:
        return Template([], [], [tokenizer["eos"]])
