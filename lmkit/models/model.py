"""The model classes: a token embedding, one or two stacks, and the heads that a task asked for."""

import torch
from torch import Tensor, nn

from lmkit.kernels.logits import fp32_matmul
from lmkit.nn.attention import AttentionPlan, EncodedSource, PackedAttention
from lmkit.nn.packed import PackedTokens
from lmkit.nn.parts import Parts
from lmkit.nn.stack import Stack


class Model(nn.Module):
    """A network that gives hidden states, one row per token. Losses and search are outside."""

    stack: Stack
    """The stack whose states come out: the only one, or the decoder."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.config = config = parts.config
        self.embedding = nn.Embedding(config.vocab_size, parts.table_width)
        self.pooler: nn.Module = nn.Identity()
        self.heads = nn.ModuleDict()

    def run(
        self, tokens: PackedTokens, plan: AttentionPlan, layers: tuple[int, ...] = ()
    ) -> Tensor:
        """The last stack's states. `layers` replace the configuration's `output_layers`."""
        vectors = self.embedding(tokens.ids)
        return self.stack(vectors, tokens, plan, layers or self.config.output_layers)

    def encode(self, source: PackedTokens) -> Tensor:
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        head = self.vocabulary_head
        return fp32_matmul(head.transform(states), self.output_embedding, head.bias)

    @property
    def output_embedding(self) -> Tensor:
        return (self.vocabulary_head.table or self.embedding).weight

    @property
    def vocabulary_head(self) -> "VocabularyHead":
        head = self.heads["vocabulary"]
        assert isinstance(head, VocabularyHead)
        return head


class SingleStack(Model):
    """An encoder-only or decoder-only model."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.stack = Stack(parts, parts.config.layers)

    def forward(
        self, tokens: PackedTokens, source: None = None, layers: tuple[int, ...] = ()
    ) -> Tensor:
        return self.run(tokens, PackedAttention(tokens, self.config.causal), layers)


class SourceEncoder(nn.Module):
    """The encoder's token embedding and extra layers, where sources have their own vocabulary."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        config = parts.config
        self.embedding = nn.Embedding(config.source_vocab_size, config.width)
        self.stack = Stack(parts, config.source_layers) if config.source_layers else None

    def forward(self, source: PackedTokens, plan: AttentionPlan) -> Tensor:
        vectors = self.embedding(source.ids)
        return self.stack(vectors, source, plan) if self.stack else vectors


class EncoderDecoder(Model):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.source = SourceEncoder(parts) if parts.config.source_vocab_size else None
        self.encoder = Stack(parts, parts.config.layers)
        self.stack = Stack(parts, parts.config.decoder_layers, has_cross_attention=True)

    def encode(self, source: PackedTokens) -> Tensor:
        plan = PackedAttention(source, False)
        vectors = self.source(source, plan) if self.source else self.embedding(source.ids)
        return self.encoder(vectors, source, plan)

    def forward(
        self, tokens: PackedTokens, source: PackedTokens, layers: tuple[int, ...] = ()
    ) -> Tensor:
        encoded = EncodedSource(self.encode(source), source.whole_lengths, tokens.lengths)
        return self.run(tokens, PackedAttention(tokens, True, encoded), layers)


class VocabularyHead(nn.Module):
    """The LM head: what lies between states and output embedding. In GPT and BART, nothing."""

    def __init__(
        self,
        transform: nn.Module | None = None,
        bias_size: int = 0,
        table: nn.Embedding | None = None,
    ) -> None:
        """`table` is an output embedding that is not tied to the input embedding."""
        super().__init__()
        self.transform, self.table = transform or nn.Sequential(), table
        self.bias = nn.Parameter(torch.zeros(bias_size)) if bias_size else None
