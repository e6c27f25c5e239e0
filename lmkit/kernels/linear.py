"""Linear layers, and the kernels that train them faster on a CPU.

oneDNN's are private to torch, and so are probed before use. `F.linear` is the fallback.
"""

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

# oneDNN lays a weight out for an expected number of rows; the result serves any number.
TYPICAL_ROWS = 64
KERNEL_IS_MISSING = (AttributeError, RuntimeError, NotImplementedError)


def onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, then: tuple[str, str] = ("none", "")
) -> Tensor:
    """`then` names an activation and its variant, which is applied while the result is cached."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, then[0], [], then[1])


def pack_for_onednn(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)


@functools.cache
def has_onednn() -> bool:
    x = torch.arange(32.0, device="cpu").view(4, 8)
    try:
        return torch.equal(onednn_linear(x, pack_for_onednn(x)), x @ x.T) and torch.equal(
            onednn_linear(x, x), x @ x.T
        )
    except KERNEL_IS_MISSING:
        return False


@functools.cache
def _is_amd() -> bool:
    """MKL keeps its best kernels for Intel's processors.

    Kernels are chosen by the make and not by a timing, so that a resumed run rounds as before.
    """
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())


@functools.cache
def widest_instructions() -> str:
    return torch.backends.cpu.get_cpu_capability()


def _is_fp32_on_amd(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and _is_amd()
    )


def _use_native(x: Tensor, weight: Tensor) -> bool:
    return bool(x.ndim == 2 and _is_fp32_on_amd(x) and native.kernels_for(x, weight))


def _use_onednn(x: Tensor) -> bool:
    return _is_fp32_on_amd(x) and widest_instructions() == "AVX512" and has_onednn()


class _WithGradient(torch.autograd.Function):
    """For a kernel that has no gradient of its own. Each gradient is one more product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matmul: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.matmul = matmul
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight, grad_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            ctx.matmul(grad, weight.T) if grad_x else None,
            _weight_gradient(ctx.matmul, x, grad) if grad_weight else None,
            grad.sum(0) if grad_bias else None,
            None,
        )


def _weight_gradient(matmul: Any, x: Tensor, grad: Tensor) -> Tensor:
    """oneDNN is the faster with the sides exchanged."""
    return matmul(x.T, grad.T).T if matmul is onednn_linear else matmul(grad.T, x.T)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for (rows, inputs), on the fastest kernel that this machine has."""
    if _use_native(x, weight):
        return _WithGradient.apply(x, weight, bias, native_matmul)
    if _use_onednn(x):
        return _WithGradient.apply(x, weight, bias, onednn_linear)
    return F.linear(x, weight, bias)


def sharing_weight(matmul: Callable[..., Tensor], weight: Tensor) -> Callable[..., Tensor]:
    """`matmul` for many inputs with one weight and no gradient. The weight is laid out once."""
    packed = functools.cache(lambda: packed_weight(weight))

    def shared(x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(x) > 1 and _use_native(x, weight):
            return native_matmul(x, weight, bias, packed=packed())
        return matmul(x, weight, bias)

    return shared


def add_weight_gradient(total: Tensor, x: Tensor, grad: Tensor) -> None:
    """Adds the gradient of `linear`'s weight, in place where the kernel and the types allow."""
    if _use_native(x, grad) and total.is_contiguous():
        native_matmul(grad.T, x.T, total=total)
    elif _use_onednn(x) or torch.is_autocast_enabled(x.device.type) or x.dtype != grad.dtype:
        total += linear(x.T, grad.T).T
    else:
        total.addmm_(grad.T, x)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
