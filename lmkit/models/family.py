"""What sets one paper's models apart: how they are built, fed, read and trained."""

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
from lmkit.nn.bilstm import BiLstm
from lmkit.nn.block import Parts
from lmkit.nn.config import ModelConfig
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
    Config: type[ModelConfig] = ModelConfig
    """A subclass of it holds any settings of the family's own."""
    Body: type[Model] = SingleStack
    hf_layouts: tuple[HfLayout, ...] = ()
    template_roles: tuple[str, ...] = ("bos", "eos")
    is_encoder = False
    """It has one stack, which can read in both directions."""

    objective: str
    """The pre-training task of its paper."""
    sentence_task = "none"
    has_short_first_phase = False
    """Pre-training has a first phase of short examples."""
    has_auxiliary_lm = False
    """Fine-tuning adds a language model's loss to the task's."""
    reads_both_orders = False
    """A pair whose order means nothing is read both ways round."""
    pretraining: dict[str, Any]
    """The paper's training options."""
    finetuning: dict[str, Any]
    finetuning_by_task: dict[str, dict[str, Any]] = {}

    def body(self) -> Model:
        return self.Body(self)

    def head(self, name: str, outputs: int) -> nn.Module:
        """Each kind of head is made by the method `NAME_head`."""
        return getattr(self, f"{name}_head")(outputs)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        return VocabularyHead(self, transformed=self.is_encoder)

    def tagger_head(self, outputs: int) -> nn.Module:
        dropout, output = Dropout(self.config.head_dropout), Linear(self.config.width, outputs)
        return nn.Sequential(OrderedDict(dropout=dropout, output=output))

    def classifier_head(self, outputs: int) -> nn.Module:
        """Reads the one state that stands for a sequence."""
        return self.tagger_head(outputs)

    def sentence_head(self, outputs: int) -> nn.Module:
        return Linear(self.config.width, outputs)

    span_head = sentence_head

    def pair_head(self, outputs: int) -> nn.Module:
        """Sentence-BERT's, on two vectors and their difference."""
        return Linear(3 * self.config.width, outputs)

    def bilstm_head(self, outputs: int) -> nn.Module:
        return BiLstm(self.config.width * max(len(self.config.output_layers), 1), self.config.width)

    def score_choices(self, head: Any, states: Tensor, batch: Batch) -> Tensor:
        """`states` has a row for each choice of each example."""
        return head(states)

    def initialise_matrix(self, name: str, weight: Tensor) -> None:
        nn.init.normal_(weight, std=INIT_DEVIATION)

    def template(self, tokenizer: Tokenizer) -> Template:
        """RoBERTa's and BART's, unless a family says otherwise."""
        between = [tokenizer["eos"]] * self.config.separators
        return Template([tokenizer["bos"]], between, [tokenizer["eos"]])

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        """The input for understanding one text or a pair, by default as an encoder has it."""
        ids = self.template(tokenizer).fill(texts)
        segments = np.arange(len(ids)) > len(texts[0]) + 1
        # In the left-to-right ablation the first token sees nothing but itself.
        return Sequence(ids, segments=segments, read=len(ids) - 1 if self.config.causal else 0)


def two_layer_classifier(config: ModelConfig, outputs: int) -> nn.Module:
    """The head of fairseq's RoBERTa and BART."""
    layers: dict[str, nn.Module] = {
        "input_dropout": Dropout(config.head_dropout),
        "dense": Linear(config.width, config.width),
        "activation": nn.Tanh(),
        "dropout": Dropout(config.head_dropout),
        "output": Linear(config.width, outputs),
    }
    return nn.Sequential(OrderedDict(layers))
