"""The base class of model families, and the templates of their inputs."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from lmkit.data.examples import Batch, Sequence, joined
from lmkit.kernels.dropout import Dropout
from lmkit.kernels.linear import Linear
from lmkit.models.hf_layout import HfLayout
from lmkit.models.model import Model, SingleStack, VocabularyHead
from lmkit.nn.config import ModelConfig
from lmkit.nn.packed import pooled
from lmkit.nn.parts import Parts
from lmkit.tokenization.tokenizer import Tokenizer

INIT_DEVIATION = 0.02


@dataclass(frozen=True)
class Template:
    """The special tokens around and between the texts of one input."""

    opening: list[int]
    between: list[int]
    closing: list[int]

    def overhead(self, texts: int) -> int:
        return len(self.opening) + (texts - 1) * len(self.between) + len(self.closing)

    def fill(self, texts: list[np.ndarray]) -> np.ndarray:
        inner = [part for text in texts for part in (self.between, text)][1:]
        return joined(self.opening, *inner, self.closing)


class Family(Parts):
    """One paper's kind of model: its layers, heads, special tokens and training defaults."""

    Config: type[ModelConfig] = ModelConfig
    """The class of its configuration: a subclass, if the family has settings of its own."""
    Body: type[Model] = SingleStack
    hf_layouts: tuple[HfLayout, ...] = ()
    template_roles: tuple[str, ...] = ("bos", "eos")
    is_encoder = False
    """It has one stack, which can read in both directions."""

    objective: str
    """The pre-training task of its paper."""
    task_defaults: dict[str, dict[str, Any]] = {}
    """For a task, the options in which its paper differs."""
    sentence_task = "none"
    has_short_first_phase = False
    """Pre-training has a first phase of short examples."""
    has_auxiliary_lm = False
    """Fine-tuning adds a language model's loss to the task's."""
    reads_both_orders = False
    """A pair whose order means nothing is read both ways round."""
    can_decode = True
    """It can write token by token, from a cache of keys and values."""
    translates = False
    """All its published models are for translation."""
    task_prefix: re.Pattern[str] | None = None
    """Matches the words that tell it what to do with a source. Its group asks for a translation."""
    pretraining: dict[str, Any]
    """The paper's training options."""
    finetuning: dict[str, Any]
    finetuning_by_task: dict[str, dict[str, Any]] = {}

    @property
    def pools_every_token(self) -> bool:
        """Whether a classifier reads the mean of a sequence's states, and not one of them."""
        return False

    def body(self) -> Model:
        return self.Body(self)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        if not self.is_encoder:
            return VocabularyHead()
        return VocabularyHead(self.transform(), self.config.vocab_size)

    def transform(self) -> nn.Module:
        """BERT's layer between the hidden states and the output embedding."""
        dense, norm = self.linear(self.config.width, self.table_width), self.norm(self.table_width)
        return named_layers(dense=dense, activation=self.activation(), norm=norm)

    def tagger_head(self, outputs: int) -> nn.Module:
        dropout, output = Dropout(self.config.head_dropout), Linear(self.config.width, outputs)
        return named_layers(dropout=dropout, output=output)

    def classifier_head(self, outputs: int) -> nn.Module:
        """The head that maps a sequence's pooled state to logits."""
        return self.tagger_head(outputs)

    def pool(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """What a classifier reads, with a row for each sequence."""
        if self.pools_every_token:
            return pooled(states, batch.tokens.lengths)
        return model.pooler(states[batch.pooled_rows])

    def score_choices(self, head: Any, states: Tensor, batch: Batch) -> Tensor:
        """The logits of multiple choice. `states` has a row for each choice of each example."""
        return head(states)

    def initialise_matrix(self, name: str, weight: Tensor) -> None:
        nn.init.normal_(weight, std=INIT_DEVIATION)

    def template(self, tokenizer: Tokenizer) -> Template:
        """The special tokens of an input: by default, RoBERTa's and BART's."""
        between = [tokenizer["eos"]] * self.config.separators
        return Template([tokenizer["bos"]], between, [tokenizer["eos"]])

    def target_template(self, tokenizer: Tokenizer) -> Template:
        return self.template(tokenizer)

    def decoder_input(self, tokenizer: Tokenizer, target: np.ndarray) -> np.ndarray:
        """What a decoder reads as it writes `target`, which has its special tokens."""
        return joined(target[-1:], target[:-1])

    def opening_tokens(self, tokenizer: Tokenizer) -> dict[str, int | None]:
        """For generation: the decoder's first input, and the output that is forced after it."""
        template = self.target_template(tokenizer)
        start = self.decoder_input(tokenizer, template.fill([joined([])]))[0]
        return {"start_token": int(start), "first_token": next(iter(template.opening), None)}

    def languages(self, tokenizer: Tokenizer) -> list[str]:
        """The languages it has tokens for. If any, `Config` has source_lang and target_lang."""
        return []

    def zero_token(self, tokenizer: Tokenizer) -> int | None:
        """The token whose embedding stays zero in training, if it is so at the start."""
        return None

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        """The input for understanding one text or a pair, by default as an encoder has it."""
        ids = self.template(tokenizer).fill(texts)
        segments = np.arange(len(ids)) > len(texts[0]) + 1
        # In the left-to-right ablation the first token sees nothing but itself.
        return Sequence(
            ids, segments=segments, pooled_position=len(ids) - 1 if self.config.causal else 0
        )


def named_layers(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def two_layer_classifier(
    config: ModelConfig, outputs: int, activation: nn.Module, drops_input: bool = False
) -> nn.Module:
    return named_layers(
        input_dropout=Dropout(config.head_dropout) if drops_input else nn.Identity(),
        dense=Linear(config.width, config.width),
        activation=activation,
        dropout=Dropout(config.head_dropout),
        output=Linear(config.width, outputs),
    )
