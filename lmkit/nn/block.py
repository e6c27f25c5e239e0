"""The one Transformer block, and a stack of them. States are (rows, width)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lmkit.kernels.devices import to_device
from lmkit.kernels.dropout import Dropout
from lmkit.kernels.linear import Linear
from lmkit.nn.attention import Plan
from lmkit.nn.config import ModelConfig
from lmkit.nn.packed import Packed

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
}


def layer_norm(config: ModelConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, config.norm_eps)


class Residual(nn.Module):
    """Adds a branch to the states, with layer normalisation before the branch or after the sum."""

    def __init__(self, config: ModelConfig, branch_width: int) -> None:
        super().__init__()
        self.output = Linear(branch_width, config.width)
        self.dropout = Dropout(config.dropout)
        self.norm = layer_norm(config)
        self.pre_norm = config.pre_norm

    def branch(self, x: Tensor, plan: Plan) -> Tensor:
        raise NotImplementedError

    def merge(self, x: Tensor, branch: Tensor) -> Tensor:
        x = x + self.dropout(self.output(branch))
        return x if self.pre_norm else self.norm(x)

    def forward(self, x: Tensor, plan: Plan) -> Tensor:
        return self.merge(x, self.branch(self.norm(x) if self.pre_norm else x, plan))


class SelfAttention(Residual):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, config.width)
        self.layer, self.heads = layer, config.heads
        self.qkv = Linear(config.width, 3 * config.width)
        self.weight_dropout = Dropout(config.attention_dropout)

    def branch(self, x: Tensor, plan: Plan) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        return plan.attend(self.layer, qkv, self.weight_dropout.active_rate).flatten(1)


class SourceAttention(Residual):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, config.width)
        self.layer, self.heads = layer, config.heads
        self.query = Linear(config.width, config.width)
        self.kv = Linear(config.width, 2 * config.width)
        self.weight_dropout = Dropout(config.attention_dropout)

    def project(self, source: Tensor) -> Tensor:
        return self.kv(source).unflatten(1, (2, self.heads, -1))

    def branch(self, x: Tensor, plan: Plan) -> Tensor:
        query = self.query(x).unflatten(1, (1, self.heads, -1))
        rate = self.weight_dropout.active_rate
        return plan.attend_source(self.layer, query, self.project, rate).flatten(1)


class FeedForward(Residual):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.ffn_width)
        self.input = Linear(config.width, config.ffn_width)
        self.activation = ACTIVATIONS[config.activation]()
        self.inner_dropout = Dropout(config.activation_dropout)

    def branch(self, x: Tensor, plan: Plan) -> Tensor:
        return self.inner_dropout(self.activation(self.input(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, reads_source: bool) -> None:
        super().__init__()
        self.attention = SelfAttention(config, layer)
        self.source_attention = SourceAttention(config, layer) if reads_source else None
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, plan: Plan, rows: Tensor | None = None) -> Tensor:
        """With `rows`, the others are left unfinished."""
        x = self.attention(x, plan)
        if self.source_attention:
            x = self.source_attention(x, plan)
        if rows is None:
            return self.feed_forward(x, plan)
        return x.index_copy(0, rows, self.feed_forward(x.index_select(0, rows), plan))


class Sinusoids(nn.Module):
    """Fixed positions: all the sines, then all the cosines, as fairseq orders them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, positions: Tensor) -> Tensor:
        rates = torch.logspace(0, -1, (self.width + 1) // 2, base=10000)
        angles = positions[:, None] * to_device(rates, positions.device)
        return torch.cat([angles.sin(), angles.cos()], 1)[:, : self.width]


class Stack(nn.Module):
    """Adds positions and segments to token vectors, and runs the blocks over them."""

    def __init__(
        self,
        config: ModelConfig,
        layers: int,
        reads_source: bool = False,
        output_layers: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.output_layers = [layer % (layers + 1) for layer in output_layers or (-1,)]
        self.offset = config.position_offset
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        self.positions = (
            Sinusoids(config.width)
            if config.sinusoidal
            else nn.Embedding(config.positions + self.offset, config.width)
        )
        self.segments = nn.Embedding(config.segments, config.width) if config.segments else None
        self.input_norm = layer_norm(config) if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer, reads_source) for layer in range(layers))
        self.output_norm = layer_norm(config) if config.pre_norm else nn.Identity()

    def forward(self, vectors: Tensor, tokens: Packed, plan: Plan) -> Tensor:
        positions = self.positions(tokens.positions + self.offset).to(vectors.dtype)
        x = torch.add(positions, vectors, alpha=self.scale)
        if self.segments is not None:
            x = x + self.segments(tokens.segments.clamp(max=self.segments.num_embeddings - 1))
        x = self.dropout(self.input_norm(x))
        states, last = {0: x}, max(self.output_layers)
        for layer in range(1, last + 1):
            x = self.blocks[layer - 1](x, plan, tokens.wanted if layer == last else None)
            if layer in self.output_layers:
                states[layer] = self.output_norm(x) if layer == len(self.blocks) else x
        outputs = [states[layer] for layer in self.output_layers]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
