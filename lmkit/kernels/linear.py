"""Linear layers, and every private torch kernel that makes them faster on a CPU.

The kernels are probed before use. Where one is missing, `F.linear` does the work.
"""

import functools
import platform
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# oneDNN lays a weight out for an expected number of rows; the result serves any number.
_TYPICAL_ROWS = 64
# Quantising takes several passes, which are cheap only while the numbers stay in the cache.
_NUMBERS_PER_PASS = 1 << 19
# FBGEMM walks down a weight's columns, which is slow once they outgrow the cache.
_OUTPUTS_PER_PACK = 4096
_MOST_PACKING_THREADS = 4
_KERNEL_IS_MISSING = (AttributeError, RuntimeError, NotImplementedError)

Product = Callable[[Tensor], Tensor]
Int8Kernel = Callable[[Tensor, Tensor], Product]


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


@functools.cache
def has_onednn() -> bool:
    x = torch.arange(32.0, device="cpu").view(4, 8)
    try:
        return torch.equal(_onednn(x, _pack(x)), x @ x.T) and torch.equal(_onednn(x, x), x @ x.T)
    except _KERNEL_IS_MISSING:
        return False


@functools.cache
def _is_amd() -> bool:
    """MKL keeps its best kernels for Intel's processors.

    Kernels are chosen by the make and not by a timing, so that a resumed run rounds as before.
    """
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())


@functools.cache
def _widest_instructions() -> str:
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


def _use_onednn(x: Tensor) -> bool:
    return _is_fp32_on_amd(x) and _widest_instructions() == "AVX512" and has_onednn()


def one_row_linear(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
    """On AMD's processors MKL gives one row a single thread, but shares out a batch of products."""
    even = len(weight) - len(weight) % parts
    slices = weight[:even].unflatten(0, (parts, even // parts))
    y = torch.bmm(x.expand(parts, 1, -1), slices.mT).view(1, even)
    if even < len(weight):
        y = torch.cat([y, F.linear(x, weight[even:])], 1)
    return y if bias is None else y.add_(bias)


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
    if _is_fp32_on_amd(x) and len(x) == 1 and not torch.is_grad_enabled():
        return one_row_linear(x, weight, bias, torch.get_num_threads())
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


class Halved(nn.Module):
    """For a weight that fp16 holds exactly. The arithmetic is fp32, with half as much to read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        parts = weight.detach().split(_OUTPUTS_PER_PACK)
        biases = (
            [None] * len(parts) if bias is None else bias.detach().clone().split(_OUTPUTS_PER_PACK)
        )
        self._parts = list(map(torch.ops.quantized.linear_prepack_fp16, parts, biases))

    def forward(self, x: Tensor) -> Tensor:
        outputs = [torch.ops.quantized.linear_dynamic_fp16(x, part) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _suits_fbgemm() -> bool:
    """With AVX2 alone, oneDNN is several times slower than FBGEMM on the few rows of a search."""
    return _widest_instructions() == "AVX2"


@functools.cache
def has_halved() -> bool:
    x = torch.arange(32.0, device="cpu").view(4, 8)
    try:
        return torch.equal(Halved(x, None)(x), x @ x.T)
    except _KERNEL_IS_MISSING:
        return False


def onednn_int8(weight: Tensor, scales: Tensor) -> Product:
    """The product with an int8 weight, of rows that lie within 127 of zero and are rounded."""
    packed = torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.size(1)])
    zeros = torch.zeros(len(weight), dtype=torch.long)

    def product(x: Tensor) -> Tensor:
        # Flipping the sign bit adds 128, and is cheaper than a cast to unsigned.
        unsigned = x.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return product


def fbgemm_int8(weight: Tensor, scales: Tensor) -> Product:
    zeros = torch.zeros(len(weight), dtype=torch.long)
    weight = torch._make_per_channel_quantized_tensor(weight, scales.double(), zeros, 0)
    packed = torch.ops.quantized.linear_prepack(weight, None)
    kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    return lambda x: kernel(x, 1.0, 128, packed)


@functools.cache
def safe_levels(kernel: Int8Kernel) -> int:
    """The largest integer weight that is safe, or 0. Without VNNI, pairs of products saturate."""
    ones = torch.ones(32, 64, device="cpu")
    # torch says once that its quantised tensors will go. If they have, the probe finds out.
    with warnings.catch_warnings(action="ignore"), suppress(*_KERNEL_IS_MISSING):
        for levels in (127, 63):
            product = kernel((levels * ones).to(torch.int8), torch.ones(32, device="cpu"))
            if (product(127 * ones) == 64 * 127 * levels).all():
                return levels
    return 0


def int8_kernel() -> Int8Kernel | None:
    kernels = (fbgemm_int8, onednn_int8) if _suits_fbgemm() else (onednn_int8, fbgemm_int8)
    return next(filter(safe_levels, kernels), None)


class Quantised(nn.Module):
    """A linear layer in 8-bit integers, with a scale for each output and for each input row.

    A row's own scale keeps its outliers from blurring the other rows of its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, kernel: Int8Kernel) -> None:
        super().__init__()
        weight = weight.detach()
        scales = _largest(weight) / safe_levels(kernel)
        self._kernel = kernel((weight / scales).round_().to(torch.int8), scales[:, 0])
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
        product = self._kernel(x * scales.reciprocal())
        return torch.addcmul(self._bias, product, scales, out=product if place is None else place)


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_(min=1e-30)


def for_inference(weight: Tensor, bias: Tensor | None, int8: bool) -> nn.Module | None:
    """A faster stand-in for a linear layer, if this machine has one."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    if int8 and (kernel := int8_kernel()):
        return Quantised(weight, bias, kernel)
    if _suits_fbgemm() and has_halved() and _is_exact_in_fp16(weight):
        return Halved(weight, bias)
    return Prepacked(weight, bias) if has_onednn() else None


def _is_exact_in_fp16(weight: Tensor) -> bool:
    parts = weight.detach().flatten().split(_NUMBERS_PER_PASS)
    return all(torch.equal(part.half().float(), part) for part in parts)


def prepack(model: nn.Module, int8: bool = False) -> None:
    """Replace a model's linear layers, a few at a time so that no second copy builds up."""

    def replace(name: str) -> None:
        layer: Any = model.get_submodule(name)
        # A head's few products cost nothing, and decide the answer.
        if faster := for_inference(layer.weight, layer.bias, int8 and ".blocks." in name):
            model.set_submodule(name, faster)

    names = [name for name, module in model.named_modules() if isinstance(module, Linear)]
    # FBGEMM packs on one thread.
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_PACKING_THREADS)) as pool:
        list(pool.map(replace, names))
