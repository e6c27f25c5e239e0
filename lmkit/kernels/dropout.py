"""Dropout that does not spend its time drawing random numbers."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels.cpu import native

_LEVELS = 1 << 16


def draw_seed() -> int:
    """From torch's generator, so that a block can be run again."""
    return int(torch.randint(1 << 62, ()))


def dropout(x: Tensor, rate: float, added: Tensor | None = None) -> Tensor:
    """`added` has the same shape, and is added to the result."""
    if rate and native.kernels_for(x, x if added is None else added):
        return _Native.apply(x, added, rate, draw_seed())
    dropped = _in_torch(x, rate) if rate else x
    return dropped if added is None else added + dropped


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor | None, rate: float, seed: int) -> Tensor:
        ctx.rate, ctx.seed = rate, seed
        return _drop(x, added, rate, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_added = grad if ctx.needs_input_grad[1] else None
        return _drop(grad, None, ctx.rate, ctx.seed), grad_added, None, None


def _drop(x: Tensor, added: Tensor | None, rate: float, seed: int) -> Tensor:
    x, added = x.contiguous(), None if added is None else added.expand_as(x).contiguous()
    kernels: Any = native.library()
    y, width = torch.empty_like(x), x.size(-1)
    places = x.data_ptr(), None if added is None else added.data_ptr(), y.data_ptr()
    kernels.drop(*places, x.numel() // width, width, seed, torch.get_num_threads(), rate)
    return y


def _in_torch(x: Tensor, rate: float) -> Tensor:
    """On a CPU, torch draws a double per element, serially. One 64-bit draw serves four here."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = np.random.SFC64(draw_seed()).random_raw((x.numel() + 3) // 4)
    draws = torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
    kept = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)
    return x * kept.mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def active_rate(self) -> float:
        return self.rate if self.training else 0.0

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return dropout(x, self.active_rate, added)
