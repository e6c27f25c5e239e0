"""RoBERTa (Liu et al., 2019): BERT's stack, with no segments and no pooler."""

from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.models.families.bert import BertLayout
from lmkit.models.family import Family, two_layer_classifier
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout
from lmkit.models.sizes import Architecture, register_small_sizes, resized
from lmkit.nn.config import ModelConfig
from lmkit.registry import register_architecture, register_family

ROBERTA = ModelConfig(family="roberta", layers=12, positions=512)


class RobertaLayout(BertLayout):
    """RoBERTa's files, whose position embedding has unused rows up to the padding token's id."""

    model_type, class_prefix, prefix = "roberta", "Roberta", "roberta."
    lm_class_suffix = "ForCausalLM"
    defaults = replace(ROBERTA, segments=2, norm_eps=1e-12)
    settings_outside_config = ("position_offset", "segments")
    heads = TOKEN_HEADS | {
        "heads.vocabulary": "lm_head",
        "heads.vocabulary.transform.dense": "lm_head.dense",
        "heads.vocabulary.transform.norm": "lm_head.layer_norm",
        "heads.classifier.dense": "classifier.dense",
        "heads.classifier.output": "classifier.out_proj",
    }
    role_names, reads_segments = {}, False

    def first_position(self, pad: int) -> int:
        return pad + 1

    def for_model(self, config: ModelConfig, task: str | None) -> HfLayout:
        layout = copy(self)
        if task == "multiple-choice":
            layout.heads = {
                "heads.classifier.dense": f"{self.prefix}pooler.dense",
                "heads.classifier.output": "classifier",
            }
        return layout

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = super().imported_settings(theirs)
        offset = self.first_position(theirs.get("pad_token_id", 1))
        return ours | {"position_offset": offset, "positions": ours["positions"] - offset}

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        rows = config.positions + self.first_position(ids["pad"])
        widened = replace(config, positions=rows, segments=config.segments or 1)
        return super().exported_settings(widened, ids)

    def exported_weights(
        self, weights: dict[str, Tensor], config: ModelConfig, ids: dict[str, int]
    ) -> dict[str, Tensor]:
        spare = torch.zeros(self.first_position(ids["pad"]), config.width)
        positions = torch.cat([spare, weights["stack.positions.weight"][config.position_offset :]])
        unused = {"stack.segments.weight": spare[:1]} if "segments" in self.settings else {}
        if not any(name.startswith("heads.") for name in weights):
            # Their model with no head has a pooler, which lmkit's does without.
            unused["pooler.dense.weight"] = torch.eye(config.width)
            unused["pooler.dense.bias"] = torch.zeros(config.width)
        return unused | weights | {"stack.positions.weight": positions}


@register_family("roberta")
class Roberta(Family):
    hf_layouts: tuple[HfLayout, ...] = (RobertaLayout(),)
    is_encoder, objective = True, "masked-lm"
    pretraining = {
        "batch_size": 2048,
        "max_update": 125_000,
        "lr": 5e-4,
        "warmup_updates": 10_000,
        "adam_betas": "0.9,0.98",
        "adam_eps": 1e-6,
        "clip_norm": 0,
    }
    finetuning = {
        "batch_size": 32,
        "max_epoch": 10,
        "lr": 1e-5,
        "warmup_ratio": 0.06,
        "adam_betas": "0.9,0.98",
        "adam_eps": 1e-6,
        "weight_decay": 0.1,
        "clip_norm": 0,
    }

    def classifier_head(self, outputs: int) -> nn.Module:
        return two_layer_classifier(self.config, outputs, nn.Tanh(), drops_input=True)


register_architecture("roberta-base", "roberta")(Architecture(ROBERTA))
register_architecture("roberta-large")(Architecture(resized(ROBERTA, 24, 1024)))
register_small_sizes("roberta", ROBERTA)
