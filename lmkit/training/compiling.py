"""Compiles a model's blocks, once for batches of any length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmkit.kernels.cuda.flash_attention import suits_flash
from lmkit.kernels.self_check import agrees
from lmkit.nn.attention import AttentionPlan, PackedAttention
from lmkit.nn.block import Block, FeedForward, Residual, SelfAttention


def compile_blocks(blocks: list[Block], with_flash: bool) -> None:
    """Padded attention is left out, as its groups of sequences change with every batch."""
    for block in blocks:
        attention = block.attention
        is_plain = isinstance(attention, SelfAttention) and not attention.has_position_bias
        if with_flash and is_plain and suits_flash(attention.head_width):
            block.forward = _whole(block.forward)  # type: ignore[method-assign]
            continue
        for part in block.modules():
            if isinstance(part, Residual):
                part.merge = torch.compile(part.merge, dynamic=True)  # type: ignore[method-assign]
            if isinstance(part, FeedForward):
                part.branch = torch.compile(part.branch, dynamic=True)  # type: ignore[method-assign]


def _whole(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Validation is too short to repay graphs of its own."""
    compiled = torch.compile(plain, dynamic=True)

    def forward(x: Tensor, positions: Tensor, plan: AttentionPlan, *rest: Any) -> Tensor:
        fits = (
            torch.is_grad_enabled() and isinstance(plan, PackedAttention) and plan.needs_no_padding
        )
        return (compiled if fits else plain)(x, positions, plan, *rest)

    return forward


def can_compile(device: torch.device) -> bool:
    return agrees("torch.compile", device, _try_compiling)


def _try_compiling(device: torch.device) -> None:
    def waves(x: Tensor) -> Tensor:
        return x.sin() * x

    x = torch.arange(9.0, device=device)
    torch.testing.assert_close(torch.compile(waves)(x), waves(x), rtol=1e-3, atol=1e-3)
