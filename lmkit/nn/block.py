"""The one Transformer block, and its branches. States are (rows, width)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.activations import activate
from lmkit.kernels.dropout import Dropout
from lmkit.kernels.rotary import rotated_qkv
from lmkit.nn.attention import AttentionPlan, AttentionRule, Bias
from lmkit.nn.layers import Layers
from lmkit.nn.positions import DistanceBias


class Residual(nn.Module):
    """Adds a branch to the states, with the norm before the branch or after the sum."""

    branch: Callable[..., Tensor]
    headroom = 1
    """In fp16, the output layer's inputs are divided by this, and its results multiplied."""

    def __init__(self, layers: Layers, branch_width: int) -> None:
        super().__init__()
        self.output = layers.linear(branch_width, layers.config.width)
        self.dropout = Dropout(layers.config.dropout)
        self.norm = layers.norm(layers.config.width)
        self.before, self.after = (_normed, _as_is) if layers.config.pre_norm else (_as_is, _normed)

    def merge(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.headroom > 1 and branch.dtype == torch.float16:
            output = self.output(branch / self.headroom).float() * self.headroom
        else:
            output = self.output(branch)
        return self.after(self.norm, self.dropout(output, x))

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        return self.merge(x, self.branch(self.before(self.norm, x), *context))


def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    return norm(x)


def _as_is(norm: nn.Module, x: Tensor) -> Tensor:
    return x


class SelfAttention(Residual):
    """Multi-head self-attention. `positions` are the tokens', or their `relative_positions`."""

    def __init__(self, layers: Layers, rule: AttentionRule) -> None:
        super().__init__(layers, inner := layers.config.heads * layers.head_width)
        self.qkv = layers.linear(layers.config.width, 3 * inner)
        self.heads, self.head_width, self.rule = layers.config.heads, layers.head_width, rule

    def project(self, x: Tensor, positions: Any) -> Iterable[Tensor]:
        """Queries, keys and values."""
        return self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)

    def position_bias(self, positions: Any) -> Bias | None:
        return None

    @property
    def has_position_bias(self) -> bool:
        return type(self).position_bias is not SelfAttention.position_bias

    def branch(self, x: Tensor, positions: Any, plan: AttentionPlan, layer: int) -> Tensor:
        qkv = tuple(self.project(x, positions))
        return plan.attend(layer, qkv, self.rule, self.position_bias(positions)).flatten(1)


class RotaryAttention(SelfAttention):
    """Self-attention with rotary positions, from the base numbered `base` of `Rotations`."""

    def __init__(self, layers: Layers, rule: AttentionRule, base: int = 0) -> None:
        super().__init__(layers, rule)
        self.base = base

    def project(self, x: Tensor, positions: Tensor) -> Iterable[Tensor]:
        return rotated_qkv(self.qkv(x).unflatten(1, (3, self.heads, -1)), positions[self.base])


class DistanceBiasedAttention(SelfAttention):
    """Self-attention with the relative position bias of `BucketedDistances`."""

    def position_bias(self, positions: DistanceBias) -> Bias:
        return positions


class CrossAttention(Residual):
    """A decoder's attention to the encoder's states."""

    def __init__(self, layers: Layers, rule: AttentionRule) -> None:
        width, inner = layers.config.width, layers.config.heads * layers.head_width
        super().__init__(layers, inner)
        self.query, self.kv = layers.linear(width, inner), layers.linear(width, 2 * inner)
        self.heads, self.rule = layers.config.heads, rule

    def project(self, source: Tensor) -> Iterable[Tensor]:
        return self.kv(source).unflatten(1, (2, self.heads, -1)).unbind(1)

    def branch(self, x: Tensor, plan: AttentionPlan, layer: int) -> Tensor:
        query = self.query(x).unflatten(1, (self.heads, -1))
        return plan.cross_attend(layer, query, self.project, self.rule).flatten(1)


class FeedForward(Residual):
    """The feed-forward layer. If it is `gated`, one half of its inner units scales the other."""

    def __init__(self, layers: Layers, gated: bool = False) -> None:
        super().__init__(layers, inner := layers.config.ffn_width)
        self.input = layers.linear(layers.config.width, 2 * inner if gated else inner)
        self.activation, self.gated = layers.activation(), gated
        self.inner_dropout = Dropout(layers.config.activation_dropout)

    def branch(self, x: Tensor) -> Tensor:
        return self.inner_dropout(activate(self.input(x), self.activation, self.gated))


class Block(nn.Module):
    """One Transformer layer: self-attention, in a decoder cross-attention, and feed-forward."""

    def __init__(
        self, attention: SelfAttention, cross_attention: nn.Module | None, feed_forward: nn.Module
    ) -> None:
        super().__init__()
        self.attention = attention
        self.source_attention = cross_attention  # Stored weights have this name.
        self.feed_forward = feed_forward

    def forward(
        self, x: Tensor, positions: Any, plan: AttentionPlan, layer: int, rows: Tensor | None
    ) -> Tensor:
        """With `rows`, the others are left unfinished."""
        x = self.attention(x, positions, plan, layer)
        if self.source_attention:
            x = self.source_attention(x, plan, layer)
        if rows is None:
            return self.feed_forward(x)
        return x.index_copy(0, rows, self.feed_forward(x.index_select(0, rows)))
