"""The one Transformer block, and the parts that it is built from. States are (rows, width)."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.devices import to_device
from lmkit.kernels.dropout import Dropout
from lmkit.kernels.linear import Linear
from lmkit.nn.attention import AttentionRule, Plan
from lmkit.nn.config import ModelConfig

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
}


class Parts:
    """Makes each part of a block. A family overrides the method of any part that differs."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return Linear(inputs, outputs)

    def activation(self) -> nn.Module:
        return _ACTIVATIONS[self.config.activation]()

    def norm(self) -> nn.Module:
        return LayerNorm(self.config.width, self.config.norm_eps)

    def positions(self) -> nn.Module | None:
        """Gives what is added to the token vectors. None leaves positions to attention."""
        config = self.config
        if config.sinusoidal:
            return Sinusoids(config.width)
        return nn.Embedding(config.positions + config.position_offset, config.width)

    def attention_rule(self, layer: int) -> AttentionRule:
        return AttentionRule(self.config.attention_dropout)

    def self_attention(self, layer: int) -> "SelfAttention":
        return SelfAttention(self, self.attention_rule(layer))

    def source_attention(self) -> nn.Module:
        return SourceAttention(self, AttentionRule(self.config.attention_dropout))

    def feed_forward(self) -> nn.Module:
        return FeedForward(self)

    def blocks(self, depth: int, reads_source: bool) -> list["Block"]:
        """If they are fewer than `depth`, the stack runs through them again."""
        return [Block(self, layer, reads_source) for layer in range(depth)]


class Residual(nn.Module):
    """Adds a branch to the states, with the norm before the branch or after the sum."""

    branch: Callable[..., Tensor]

    def __init__(self, parts: Parts, branch_width: int) -> None:
        super().__init__()
        self.output = parts.linear(branch_width, parts.config.width)
        self.dropout = Dropout(parts.config.dropout)
        self.norm = parts.norm()
        self.before, self.after = (_normed, _as_is) if parts.config.pre_norm else (_as_is, _normed)

    def merge(self, x: Tensor, branch: Tensor) -> Tensor:
        return self.after(self.norm, x + self.dropout(self.output(branch)))

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        return self.merge(x, self.branch(self.before(self.norm, x), *context))


def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    return norm(x)


def _as_is(norm: nn.Module, x: Tensor) -> Tensor:
    return x


class SelfAttention(Residual):
    def __init__(self, parts: Parts, rule: AttentionRule) -> None:
        super().__init__(parts, width := parts.config.width)
        self.qkv, self.heads, self.rule = parts.linear(width, 3 * width), parts.config.heads, rule
        self.head_width = width // self.heads

    def project(self, x: Tensor, positions: Tensor) -> Iterable[Tensor]:
        """Queries, keys and values. Rotary positions would turn the first two here."""
        return self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)

    def branch(self, x: Tensor, positions: Tensor, plan: Plan, layer: int) -> Tensor:
        query, key, value = self.project(x, positions)
        return plan.attend(layer, query, key, value, self.rule).flatten(1)


class SourceAttention(Residual):
    def __init__(self, parts: Parts, rule: AttentionRule) -> None:
        super().__init__(parts, width := parts.config.width)
        self.query, self.kv = parts.linear(width, width), parts.linear(width, 2 * width)
        self.heads, self.rule = parts.config.heads, rule

    def project(self, source: Tensor) -> Iterable[Tensor]:
        return self.kv(source).unflatten(1, (2, self.heads, -1)).unbind(1)

    def branch(self, x: Tensor, plan: Plan, layer: int) -> Tensor:
        query = self.query(x).unflatten(1, (self.heads, -1))
        return plan.attend_source(layer, query, self.project, self.rule).flatten(1)


class FeedForward(Residual):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.config.ffn_width)
        self.input = parts.linear(parts.config.width, parts.config.ffn_width)
        self.activation = parts.activation()
        self.inner_dropout = Dropout(parts.config.activation_dropout)

    def branch(self, x: Tensor) -> Tensor:
        return self.inner_dropout(self.activation(self.input(x)))


class Block(nn.Module):
    def __init__(self, parts: Parts, layer: int, reads_source: bool) -> None:
        super().__init__()
        self.attention = parts.self_attention(layer)
        self.source_attention = parts.source_attention() if reads_source else None
        self.feed_forward = parts.feed_forward()

    def forward(
        self, x: Tensor, positions: Tensor, plan: Plan, layer: int, rows: Tensor | None
    ) -> Tensor:
        """With `rows`, the others are left unfinished."""
        x = self.attention(x, positions, plan, layer)
        if self.source_attention:
            x = self.source_attention(x, plan, layer)
        if rows is None:
            return self.feed_forward(x)
        return x.index_copy(0, rows, self.feed_forward(x.index_select(0, rows)))


class LayerNorm(nn.LayerNorm):
    """In the states' precision, also where FSDP2 has gathered its weights in a narrower one."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class Sinusoids(nn.Module):
    """Fixed positions: all the sines, then all the cosines, as fairseq orders them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, positions: Tensor) -> Tensor:
        rates = torch.logspace(0, -1, (self.width + 1) // 2, base=10000)
        angles = positions[:, None] * to_device(rates, positions.device)
        return torch.cat([angles.sin(), angles.cos()], 1)[:, : self.width]
