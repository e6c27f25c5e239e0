"""BART (Lewis et al., 2020), and the translation baselines of Vaswani et al. (2017)."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from lmkit.data.examples import Sequence, joined
from lmkit.models.family import (
    Architecture,
    Family,
    register_small_sizes,
    resized,
    two_layer_classifier,
)
from lmkit.models.model import EncoderDecoder, Model, VocabularyHead
from lmkit.nn.config import ModelConfig
from lmkit.registry import families, register_architecture
from lmkit.tokenization.tokenizer import Tokenizer


@families.register("bart")
class Bart(Family):
    objective = "denoising"
    pretraining: ClassVar[dict[str, Any]] = {
        "batch_size": 8000,
        "max_update": 500_000,
        "lr": 4e-4,
        "warmup_updates": 10_000,
        "clip_norm": 0.1,
    }
    finetuning: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "max_epoch": 10,
        "lr": 1e-5,
        "warmup_ratio": 0.06,
        "adam_betas": "0.9,0.98",
        "clip_norm": 0,
    }

    def body(self) -> Model:
        return EncoderDecoder(self)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        return VocabularyHead(self, transformed=False)

    def classifier_head(self, outputs: int) -> nn.Module:
        return two_layer_classifier(self.config, outputs)

    def draw(self, name: str, weight: Tensor) -> None:
        if not self.config.scale_embeddings:
            super().draw(name, weight)
        elif name.endswith("embedding.weight"):
            # Once scaled, token vectors are then about as large as the sinusoids.
            nn.init.normal_(weight, std=self.config.width**-0.5)
        else:
            nn.init.xavier_uniform_(weight)

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        source = self.template(tokenizer).fill(texts)
        return Sequence(shifted(source), source=source, read=len(source) - 1)


def shifted(target: np.ndarray) -> np.ndarray:
    """The decoder's input for a target: its closing </s> moves to the front."""
    return joined(target[-1:], target[:-1])


BART = ModelConfig(decoder_layers=6)
TRANSFORMER = replace(
    resized(BART, 6, 512),
    activation="relu",
    sinusoidal=True,
    scale_embeddings=True,
    embedding_norm=False,
    attention_dropout=0.0,
)
_VASWANI = {
    "lr": 7e-4,
    "warmup_updates": 4000,
    "lr_scheduler": "inverse-sqrt",
    "adam_betas": "0.9,0.98",
    "adam_eps": 1e-9,
    "weight_decay": 0,
}

register_architecture("bart-base", "bart")(Architecture(BART))
register_architecture("bart-large")(Architecture(resized(BART, 12, 1024)))
register_small_sizes("bart", BART)
register_architecture("transformer-base", "transformer")(Architecture(TRANSFORMER, _VASWANI))
register_architecture("transformer-large", "transformer-big")(
    Architecture(replace(resized(TRANSFORMER, 6, 1024), dropout=0.3), _VASWANI | {"lr": 5e-4})
)
