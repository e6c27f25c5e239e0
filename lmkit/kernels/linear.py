"""Linear layers for training: lmkit's own matmul where it is the faster, and else `F.linear`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkit.kernels.cpu import native
from lmkit.kernels.cpu.matmul import PackedWeight, native_matmul
from lmkit.runtime import processor


def _use_native(x: Tensor, weight: Tensor) -> bool:
    """MKL keeps its best kernels for Intel's processors."""
    return bool(native.kernels_for(x, weight) and x.ndim == 2 and processor.is_amd())


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, format: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.format = format
        return native_matmul(x, PackedWeight(weight, format), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            native_matmul(grad, PackedWeight(weight.T, ctx.format)) if needs_x else None,
            native_matmul(grad.T, PackedWeight(x.T, ctx.format)) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, format: str = "fp32") -> Tensor:
    """`F.linear` for (rows, inputs), on the fastest kernel that this machine has.

    lmkit's own kernel rounds both sides to the `format`. Its sums and its result are in fp32.
    """
    if _use_native(x, weight):
        return _Native.apply(x, weight, bias, format)
    return F.linear(x, weight, bias)


def sharing_weight(matmul: Callable[..., Tensor], weight: Tensor) -> Callable[..., Tensor]:
    """`matmul` for many inputs with one weight and no gradient. The weight is packed once."""
    packed = functools.cache(lambda: PackedWeight(weight))

    def shared(x: Tensor, bias: Tensor | None = None) -> Tensor:
        if _use_native(x, weight):
            return native_matmul(x, packed(), bias)
        return matmul(x, weight, bias)

    return shared


def add_weight_gradient(total: Tensor, x: Tensor, grad: Tensor) -> None:
    """Adds the gradient of `linear`'s weight, in place where the kernel and the types allow."""
    if _use_native(x, grad) and total.is_contiguous():
        native_matmul(grad.T, PackedWeight(x.T), total=total)
    elif torch.is_autocast_enabled(x.device.type) or x.dtype != grad.dtype:
        total += F.linear(x.T, grad.T).T
    else:
        total.addmm_(grad.T, x)


class Linear(nn.Linear):
    format = "fp32"

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.format)


def use_native_bf16(model: nn.Module) -> None:
    """For the matmuls of its blocks, forwards and backwards. Weights and states stay in fp32."""
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and ".blocks." in name:
            layer.format = "bf16"
