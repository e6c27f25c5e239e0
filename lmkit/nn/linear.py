"""Linear layers, and every private torch kernel that makes them faster on a CPU.

The kernels are probed before use. Where one is missing, `F.linear` does the work.
"""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# oneDNN lays a weight out for an expected number of rows; the result serves any number.
_TYPICAL_ROWS = 64
# Quantising takes several passes, which are cheap only while the numbers stay in the cache.
_NUMBERS_PER_PASS = 1 << 19


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


@functools.cache
def has_onednn() -> bool:
    x = torch.arange(32.0, device="cpu").view(4, 8)
    try:
        return torch.equal(_onednn(x, _pack(x)), x @ x.T) and torch.equal(_onednn(x, x), x @ x.T)
    except (AttributeError, RuntimeError, NotImplementedError):
        return False


@functools.cache
def _onednn_beats_mkl() -> bool:
    """MKL keeps its wide kernels for Intel's processors.

    The choice goes by the make and not by a timing, so that a resumed run rounds as before.
    """
    info = Path("/proc/cpuinfo")
    make = info.read_text() if info.exists() else platform.processor()
    return "AuthenticAMD" in make and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _use_onednn(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and _onednn_beats_mkl()
        and has_onednn()
    )


class OneDnnLinear(torch.autograd.Function):
    """torch gives oneDNN's kernel no gradient, but each gradient is one more product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _onednn(grad, weight.T) if of_x else None,
            _onednn(x.T, grad.T).T if of_weight else None,
            grad.sum(0) if of_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for (rows, inputs), on the fastest kernel that this machine has."""
    if _use_onednn(x):
        return OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def add_weight_gradient(total: Tensor, x: Tensor, grad: Tensor) -> None:
    """Adds the gradient of `linear`'s weight, in place where the kernel and the types allow."""
    if _use_onednn(x) or torch.is_autocast_enabled(x.device.type) or x.dtype != grad.dtype:
        total += linear(x.T, grad.T).T
    else:
        total.addmm_(grad.T, x)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Prepacked(nn.Module):
    """A linear layer for inference, with its weight already in the kernel's layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = _pack(weight)
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, x: Tensor) -> Tensor:
        return _onednn(x, self._weight, self._bias)


def _pack_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.size(1)]), torch.zeros(
        len(weight), dtype=torch.long
    )


def _int8_product(x: Tensor, packed: tuple[Tensor, Tensor], scales: Tensor) -> Tensor:
    """`x` is unsigned, and stands for its value less 128."""
    weight, zeros = packed
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 128, weight, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def int8_levels() -> int:
    """The largest integer weight that is safe, or 0. Without VNNI, pairs of products saturate."""
    x = torch.full((4, 64), 255, dtype=torch.uint8, device="cpu")
    for levels in (127, 63):
        try:
            packed = _pack_int8(torch.full((32, 64), levels, dtype=torch.int8, device="cpu"))
            if (_int8_product(x, packed, torch.ones(32)) == 64 * 127 * levels).all():
                return levels
        except (AttributeError, RuntimeError, NotImplementedError):
            break
    return 0


class Quantised(nn.Module):
    """A linear layer in 8-bit integers, with a scale for each output and for each input row.

    A row's own scale keeps its outliers from blurring the other rows of its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight = weight.detach()
        self._scales = _largest(weight)[:, 0] / int8_levels()
        self._weight = _pack_int8((weight / self._scales[:, None]).round_().to(torch.int8))
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > (rows := max(_NUMBERS_PER_PASS // max(x.size(1), len(self._bias)), 256)):
            result = x.new_empty(len(x), len(self._bias))
            for part, place in zip(x.split(rows), result.split(rows), strict=True):
                self._product(part, place)
            return result
        return self._product(x, None) if len(x) else x.new_zeros(0, len(self._bias))

    def _product(self, x: Tensor, place: Tensor | None) -> Tensor:
        scales = _largest(x) / 127
        # Flipping the sign bit adds 128, and is cheaper than a cast to unsigned.
        signed = (x * scales.reciprocal()).round_().to(torch.int8)
        product = _int8_product(
            signed.view(torch.uint8).bitwise_xor_(128), self._weight, self._scales
        )
        return torch.addcmul(self._bias, product, scales, out=product if place is None else place)


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_(min=1e-30)


def for_inference(weight: Tensor, bias: Tensor | None, int8: bool) -> nn.Module | None:
    """A faster stand-in for a linear layer, if this machine has one."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    if int8 and int8_levels():
        return Quantised(weight, bias)
    return Prepacked(weight, bias) if has_onednn() else None


def prepack(model: nn.Module, int8: bool = False) -> None:
    """Replace a model's linear layers, one at a time so that no second copy builds up."""
    for name in [name for name, module in model.named_modules() if isinstance(module, Linear)]:
        layer: Any = model.get_submodule(name)
        # A head's few products cost nothing, and decide the answer.
        if faster := for_inference(layer.weight, layer.bias, int8 and ".blocks." in name):
            model.set_submodule(name, faster)
