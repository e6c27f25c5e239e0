"""BERT (Devlin et al., 2019), and RoBERTa, which has no segments and no pooler."""

from collections import OrderedDict
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from lmkit.data.examples import Sequence
from lmkit.kernels.linear import Linear
from lmkit.models.family import (
    INIT_DEVIATION,
    Architecture,
    Family,
    Template,
    register_small_sizes,
    resized,
    two_layer_classifier,
)
from lmkit.models.model import Model, SingleStack, VocabularyHead
from lmkit.nn.config import ModelConfig
from lmkit.registry import families, register_architecture
from lmkit.tokenization.tokenizer import Tokenizer


class _Masked(Family):
    objective = "masked-lm"

    def body(self) -> Model:
        return SingleStack(self)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        return VocabularyHead(self, transformed=True)

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        ids = self.template(tokenizer).fill(texts)
        segments = np.arange(len(ids)) > len(texts[0]) + 1
        # In the left-to-right ablation the first token sees nothing but itself.
        return Sequence(ids, segments=segments, read=len(ids) - 1 if self.config.causal else 0)


@families.register("bert")
class Bert(_Masked):
    pretraining: ClassVar[dict[str, Any]] = {
        "batch_size": 256,
        "max_update": 1_000_000,
        "lr": 1e-4,
        "warmup_updates": 10_000,
        "adam_eps": 1e-6,
    }
    finetuning: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "max_epoch": 3,
        "lr": 3e-5,
        "warmup_ratio": 0.1,
        "adam_eps": 1e-6,
    }

    def body(self) -> Model:
        model, width = super().body(), self.config.width
        model.pooler = nn.Sequential(OrderedDict(dense=Linear(width, width), activation=nn.Tanh()))
        return model

    def draw(self, name: str, weight: Tensor) -> None:
        nn.init.trunc_normal_(weight, 0, INIT_DEVIATION, -2 * INIT_DEVIATION, 2 * INIT_DEVIATION)

    def template(self, tokenizer: Tokenizer) -> Template:
        return Template([tokenizer["bos"]], [tokenizer["eos"]], [tokenizer["eos"]])


@families.register("roberta")
class Roberta(_Masked):
    pretraining: ClassVar[dict[str, Any]] = {
        "batch_size": 2048,
        "max_update": 125_000,
        "lr": 5e-4,
        "warmup_updates": 10_000,
        "adam_betas": "0.9,0.98",
        "adam_eps": 1e-6,
        "clip_norm": 0,
    }
    finetuning: ClassVar[dict[str, Any]] = {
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
        return two_layer_classifier(self.config, outputs)


BERT = ModelConfig(
    family="bert",
    vocab_size=30522,
    layers=12,
    positions=512,
    position_offset=0,
    segments=2,
    norm_eps=1e-12,
    head_dropout=0.1,
)
ROBERTA = ModelConfig(family="roberta", layers=12, positions=512)

register_architecture("bert-base", "bert")(Architecture(BERT))
register_architecture("bert-large")(Architecture(resized(BERT, 24, 1024)))
register_architecture("roberta-base", "roberta")(Architecture(ROBERTA))
register_architecture("roberta-large")(Architecture(resized(ROBERTA, 24, 1024)))
register_small_sizes("bert", BERT)
