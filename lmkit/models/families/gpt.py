"""GPT-1 (Radford et al., 2018), and GPT-2, which moves the layer normalisation."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from lmkit.data.examples import NO_TARGET, Batch, Sequence, joined
from lmkit.models.family import (
    INIT_DEVIATION,
    Architecture,
    Family,
    Template,
    register_small_sizes,
)
from lmkit.models.model import Model, SingleStack, VocabularyHead
from lmkit.nn.config import ModelConfig
from lmkit.registry import families, register_architecture
from lmkit.tokenization.tokenizer import Tokenizer


@families.register("gpt")
class Gpt(Family):
    objective = "causal-lm"
    template_roles = ("start", "delimiter", "extract")
    pretraining: ClassVar[dict[str, Any]] = {
        "batch_size": 64,
        "max_epoch": 100,
        "lr": 2.5e-4,
        "warmup_updates": 2000,
        "lr_scheduler": "cosine",
    }
    finetuning: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "max_epoch": 3,
        "lr": 6.25e-5,
        "warmup_ratio": 0.002,
    }

    def body(self) -> Model:
        return SingleStack(self)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        return VocabularyHead(self, transformed=False)

    def score_choices(self, head: Any, states: Tensor, batch: Batch) -> Tensor:
        """An example's choices share one dropout mask, as in the authors' code.

        GPT-2's states have a few huge values. Dropping those for one choice would drown the rest.
        """
        kept = head.dropout(states.new_ones(batch.size, states.size(1)))
        return head.output(states * kept[batch.owners])

    def draw(self, name: str, weight: Tensor) -> None:
        # Without a norm after each sum, the branches' variances would add up with depth.
        scaled = self.config.pre_norm and ".blocks." in name and name.endswith("output.weight")
        branches = 2 * self.config.layers if scaled else 1
        nn.init.normal_(weight, std=INIT_DEVIATION / branches**0.5)

    def template(self, tokenizer: Tokenizer) -> Template:
        """A model that was never fine-tuned here has none of the three tokens, and needs none."""
        roles = self.template_roles
        return Template(*([tokenizer[role]] if role in tokenizer.ids else [] for role in roles))

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        ids = self.template(tokenizer).fill(texts)
        if not len(ids):
            ids = joined(tokenizer.ids.get("eos", 0))
        return Sequence(ids, targets=joined(ids[1:], NO_TARGET), read=len(ids) - 1)


GPT = ModelConfig(
    family="gpt",
    vocab_size=40478,
    layers=12,
    positions=512,
    position_offset=0,
    embedding_norm=False,
    activation="gelu-tanh",
    causal=True,
    head_dropout=0.1,
)
GPT2 = replace(GPT, vocab_size=50257, positions=1024, pre_norm=True)

register_architecture("gpt", "gpt1", "gpt-1", "openai-gpt")(Architecture(GPT))
register_architecture("gpt2", "gpt-2")(Architecture(GPT2))
register_small_sizes("gpt", GPT)
