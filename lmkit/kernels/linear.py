"""Linear layers for training: lmkit's own matmul where it is the faster, and else `F.linear`."""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels.cpu import native
from lmkit.kernels.cpu.matmul import native_matmul, packed_weight


@functools.cache
def _is_amd() -> bool:
    """MKL keeps its best kernels for Intel's processors.

    Kernels are chosen by the make and not by a timing, so that a resumed run rounds as before.
    """
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())


def _use_native(x: Tensor, weight: Tensor) -> bool:
    return bool(native.kernels_for(x, weight) and x.ndim == 2 and _is_amd())


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return native_matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            native_matmul(grad, weight.T) if needs_x else None,
            native_matmul(grad.T, x.T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for (rows, inputs), on the fastest kernel that this machine has."""
    return (_Native.apply if _use_native(x, weight) else F.linear)(x, weight, bias)


def sharing_weight(matmul: Callable[..., Tensor], weight: Tensor) -> Callable[..., Tensor]:
    """`matmul` for many inputs with one weight and no gradient. The weight is packed once."""
    packed = functools.cache(lambda: packed_weight(weight))

    def shared(x: Tensor, bias: Tensor | None = None) -> Tensor:
        if _use_native(x, weight):
            return native_matmul(x, weight, bias, packed=packed())
        return matmul(x, weight, bias)

    return shared


def add_weight_gradient(total: Tensor, x: Tensor, grad: Tensor) -> None:
    """Adds the gradient of `linear`'s weight, in place where the kernel and the types allow."""
    if _use_native(x, grad) and total.is_contiguous():
        native_matmul(grad.T, x.T, total=total)
    elif torch.is_autocast_enabled(x.device.type) or x.dtype != grad.dtype:
        total += F.linear(x.T, grad.T).T
    else:
        total.addmm_(grad.T, x)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
