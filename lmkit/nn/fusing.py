"""Gives as much of each block as it can to one native call, once the model's weights are packed.

A part whose norm, activation or arithmetic is a family's own stays as it is.
"""

from typing import Any

from torch import Tensor, nn

from lmkit.kernels.activations import name_of
from lmkit.kernels.cpu.layers import FusedBlock, FusedLayers, NativeLinear
from lmkit.nn.attention import AttentionPlan, PackedAttention
from lmkit.nn.block import Block, FeedForward, Residual, SelfAttention
from lmkit.nn.layers import LayerNorm, RmsNorm
from lmkit.runtime import processor


def fuse_blocks(model: nn.Module, pre_norm: bool) -> None:
    for block in (each for each in model.modules() if isinstance(each, Block)):
        qkv = getattr(block.attention, "qkv", None)
        if isinstance(qkv, NativeLinear) and processor.has_native_bf16():
            block.attention.rule.in_bf16 = qkv.packed.format in ("bf16", "int8")
        feed_forward = _fuse_feed_forward(block.feed_forward, pre_norm)
        _fuse_output(block.source_attention, pre_norm)
        output = _fuse_output(block.attention, pre_norm)
        if feed_forward and output and _is_plain(block):
            _fuse_whole(block, output, feed_forward, pre_norm)


def _inherits(part: Any, kind: type, *methods: str) -> bool:
    own = type(part)
    return issubclass(own, kind) and all(getattr(own, x) is getattr(kind, x) for x in methods)


def _can_fuse(part: Any) -> bool:
    return (
        _inherits(part, Residual, "forward", "merge")
        and isinstance(part.output, NativeLinear)
        and type(part.norm) in (LayerNorm, RmsNorm)
        and part.norm.weight is not None
    )


def _fuse_output(part: Any, pre_norm: bool) -> FusedLayers | None:
    if not _can_fuse(part):
        return None
    fused = FusedLayers(part.output, after=None if pre_norm else part.norm)
    part.merge = lambda x, branch: fused(branch, x)
    return fused


def _fuse_feed_forward(part: Any, pre_norm: bool) -> FusedLayers | None:
    if not (
        _can_fuse(part)
        and _inherits(part, FeedForward, "branch")
        and isinstance(part.input, NativeLinear)
        and (activation := name_of(part.activation))
    ):
        return None
    norms = (part.norm, None) if pre_norm else (None, part.norm)
    fused = FusedLayers(part.output, part.input, activation, part.gated, *norms)
    part.forward = lambda x: fused(x, x)
    return fused


def _is_plain(block: Block) -> bool:
    return (
        _inherits(block, Block, "forward")
        and _inherits(block.attention, SelfAttention, "project", "branch")
        and not block.attention.has_position_bias
        and isinstance(block.attention.qkv, NativeLinear)
        and block.attention.rule.window is None
        and not block.source_attention
    )


def _fuse_whole(block: Any, output: FusedLayers, feed_forward: FusedLayers, pre_norm: bool) -> None:
    attention, in_parts = block.attention, block.forward
    qkv = FusedLayers(attention.qkv, before=attention.norm if pre_norm else None)
    rule = attention.rule
    fused = FusedBlock((qkv, output, feed_forward), attention.heads, rule.scale, rule.in_bf16)

    def forward(
        x: Tensor, positions: Any, plan: AttentionPlan, layer: int, rows: Tensor | None
    ) -> Tensor:
        # A subclass does more than attend: that of a prefill fills the KV cache.
        if rows is None and type(plan) is PackedAttention and plan.edges is not None:
            return fused(x, plan.edges, plan.causal)
        return in_parts(x, positions, plan, layer, rows)

    block.forward = forward
