"""Stand-ins for linear layers in inference, with their weights in a CPU kernel's own layout."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.linear import (
    KERNEL_IS_MISSING,
    TYPICAL_ROWS,
    Linear,
    has_onednn,
    onednn_linear,
    pack_for_onednn,
    widest_instructions,
)

# Quantising takes several passes, which are cheap only while the numbers stay in the cache.
_NUMBERS_PER_PASS = 1 << 19
# FBGEMM walks down a weight's columns, which is slow once they outgrow the cache.
_OUTPUTS_PER_PACK = 4096
_MOST_PACKING_THREADS = 4

Product = Callable[[Tensor], Tensor]
Int8Kernel = Callable[[Tensor, Tensor], Product]


def _row_step(rows: int) -> int:
    """oneDNN keeps about a megabyte for each shape that it meets, so shapes come in steps of 3%."""
    return 1 << max(rows.bit_length() - 6, 0)


def rows_to_add(rows: int) -> int:
    """With so many more, no layer has to copy its input to reach one of those shapes."""
    return -rows % _row_step(rows)


def _in_few_shapes(product: Product, x: Tensor) -> Tensor:
    extra = rows_to_add(len(x))
    return product(torch.cat([x, x[:extra]]))[: len(x)] if extra else product(x)


class GeluInPlace(nn.Module):
    """torch's exact GELU is oneDNN's too. A block has no other use for the input."""

    def forward(self, x: Tensor) -> Tensor:
        odd = len(x) % _row_step(len(x)) if x.is_cpu else 0
        for part in x.split([len(x) - odd, odd]) if odd else [x]:
            torch.ops.aten.gelu_(part)
        return x


class Fp32Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = pack_for_onednn(weight)
        self._bias = None if bias is None else bias.detach().clone()
        self.then = ("none", "")

    def forward(self, x: Tensor) -> Tensor:
        product = partial(onednn_linear, weight=self._weight, bias=self._bias, then=self.then)
        return _in_few_shapes(product, x)


def absorbs(layer: nn.Module, activation: nn.Module) -> bool:
    """Makes the layer apply the activation too, if its kernel can."""
    if not isinstance(layer, Fp32Linear) or not isinstance(activation, GeluInPlace | nn.GELU):
        return False
    layer.then = ("gelu", getattr(activation, "approximate", "none"))
    return True


class Fp16Linear(nn.Module):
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
    return widest_instructions() == "AVX2"


@functools.cache
def has_fp16_kernel() -> bool:
    x = torch.arange(32.0, device="cpu").view(4, 8)
    try:
        return torch.equal(Fp16Linear(x, None)(x), x @ x.T)
    except KERNEL_IS_MISSING:
        return False


def onednn_int8(weight: Tensor, scales: Tensor) -> Product:
    """The product with an int8 weight, of rows that lie within 127 of zero and are rounded."""
    packed = torch.ops.onednn.qlinear_prepack(weight, [TYPICAL_ROWS, weight.size(1)])
    zeros = torch.zeros(len(weight), dtype=torch.long)

    def product(x: Tensor) -> Tensor:
        # Flipping the sign bit adds 128, and is cheaper than a cast to unsigned.
        unsigned = x.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return partial(_in_few_shapes, product)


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
    with warnings.catch_warnings(action="ignore"), suppress(*KERNEL_IS_MISSING):
        for levels in (127, 63):
            product = kernel((levels * ones).to(torch.int8), torch.ones(32, device="cpu"))
            if (product(127 * ones) == 64 * 127 * levels).all():
                return levels
    return 0


def int8_kernel() -> Int8Kernel | None:
    kernels = (fbgemm_int8, onednn_int8) if _suits_fbgemm() else (onednn_int8, fbgemm_int8)
    return next(filter(safe_levels, kernels), None)


class Int8Linear(nn.Module):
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


def packed_linear(weight: Tensor, bias: Tensor | None, int8: bool) -> nn.Module | None:
    """A faster stand-in for a linear layer, if this machine has one."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    if int8 and (kernel := int8_kernel()):
        return Int8Linear(weight, bias, kernel)
    if _suits_fbgemm() and has_fp16_kernel() and _is_exact_in_fp16(weight):
        return Fp16Linear(weight, bias)
    return Fp32Linear(weight, bias) if has_onednn() else None


def _is_exact_in_fp16(weight: Tensor) -> bool:
    parts = weight.detach().flatten().split(_NUMBERS_PER_PASS)
    return all(torch.equal(part.half().float(), part) for part in parts)


def pack_linear_layers(model: nn.Module, int8: bool = False) -> None:
    """Replace a model's linear layers, a few at a time so that no second copy builds up."""

    def replace(name: str) -> None:
        layer: Any = model.get_submodule(name)
        # A head's few products cost nothing, and decide the answer.
        if faster := packed_linear(layer.weight, layer.bias, int8 and ".blocks." in name):
            model.set_submodule(name, faster)

    names = [name for name, module in model.named_modules() if isinstance(module, Linear)]
    # FBGEMM packs on one thread.
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_PACKING_THREADS)) as pool:
        list(pool.map(replace, names))

    for name, module in list(model.named_modules()):
        if isinstance(module, nn.GELU) and module.approximate == "none" and ".blocks." in name:
            model.set_submodule(name, GeluInPlace())
