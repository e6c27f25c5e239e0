"""Turns queries and keys by their positions. Each number pairs with the one half a head away."""

from typing import Any

import torch
from torch import Tensor

from lmkit.kernels.cpu import native


def rotated_qkv(x: Tensor, turn: Tensor) -> tuple[Tensor, ...]:
    """`x` is (rows, 3, heads, head width). `turn` has each row's cosines, and then its sines."""
    if native.kernels_for(x, turn):
        return _Native.apply(x, turn.contiguous()).unbind(1)
    turning, value = x.flatten(1, 2).split(2 * x.size(2), 1)
    cos, sin = turn[:, :, None]
    turned, half = turning * cos, x.size(3) // 2
    turned[..., :half].addcmul_(turning[..., half:], sin[..., :half], value=-1)
    turned[..., half:].addcmul_(turning[..., :half], sin[..., half:])
    return *turned.to(x.dtype).chunk(2, 1), value


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, turn: Tensor) -> Tensor:
        ctx.turn = turn
        return _rotate(x, turn, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate(grad, ctx.turn, -1), None


def _rotate(x: Tensor, turn: Tensor, sign: int) -> Tensor:
    (rows, _, heads, width), x = x.shape, x.contiguous()
    assert turn.shape == (2, rows, width)
    kernels: Any = native.library()
    y = torch.empty_like(x)
    places = (each.data_ptr() for each in (x, turn[0], turn[1], y))
    kernels.rotate(*places, rows, 3 * heads, 2 * heads, width, torch.get_num_threads(), sign)
    return y
