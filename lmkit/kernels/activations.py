"""A feed-forward layer's activation, with its gate if it has one."""

from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.cpu import native

NATIVE_ACTIVATIONS = (None, "gelu", "gelu-tanh", "relu", "silu")
"""As activations.h numbers them."""
_NAMES = {
    (nn.GELU, "none"): "gelu",
    (nn.GELU, "tanh"): "gelu-tanh",
    (nn.ReLU, None): "relu",
    (nn.SiLU, None): "silu",
}


def name_of(activation: nn.Module) -> str | None:
    """If the native kernels have it."""
    return _NAMES.get((type(activation), getattr(activation, "approximate", None)))


def activate(x: Tensor, activation: nn.Module, gated: bool) -> Tensor:
    """If it is `gated`, the second half of each row scales the first, once that is activated."""
    if native.kernels_for(x) and (name := name_of(activation)):
        return _Native.apply(x.contiguous(), NATIVE_ACTIVATIONS.index(name), gated)
    if not gated:
        return activation(x)
    gate, values = x.chunk(2, 1)
    return activation(gate) * values


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: int, gated: bool) -> Tensor:
        y = x.new_empty(len(x), x.size(1) // (1 + gated))
        ctx.save_for_backward(x)
        ctx.kernels = native.library()
        ctx.settings = (*y.shape, kind, gated, torch.get_num_threads())
        ctx.kernels.activate(x.data_ptr(), y.data_ptr(), *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,), grad_y = ctx.saved_tensors, grad_y.contiguous()
        grad_x = torch.empty_like(x)
        ctx.kernels.activate_backward(
            x.data_ptr(), grad_y.data_ptr(), grad_x.data_ptr(), *ctx.settings
        )
        return grad_x, None, None
