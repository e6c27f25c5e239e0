"""Stand-ins for linear layers in inference, with their weights in a CPU kernel's own layout."""

import functools
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from lmkit.kernels.activations import name_of
from lmkit.kernels.cpu import native
from lmkit.kernels.cpu.layers import NativeLinear
from lmkit.kernels.linear import Linear
from lmkit.runtime.lazy_weights import values_of
from lmkit.runtime.processor import chosen_build

# Quantising takes several passes, which are cheap only while the numbers stay in the cache.
_NUMBERS_PER_PASS = 1 << 19

# oneDNN lays a weight out for an expected number of rows; the result serves any number.
_TYPICAL_ROWS = 64
_KERNEL_IS_MISSING = (AttributeError, RuntimeError, NotImplementedError)

Matmul = Callable[[Tensor], Tensor]


def _row_step(rows: int) -> int:
    """oneDNN keeps about a megabyte for each shape that it meets, so shapes come in steps of 3%."""
    return 1 << max(rows.bit_length() - 6, 0)


def _in_few_shapes(matmul: Matmul, x: Tensor) -> Tensor:
    extra = -len(x) % _row_step(len(x))
    return matmul(torch.cat([x, x[:extra]]))[: len(x)] if extra else matmul(x)


class GeluInPlace(nn.Module):
    """The exact GELU in few shapes, as it is oneDNN's too. It overwrites its input."""

    def forward(self, x: Tensor) -> Tensor:
        odd = len(x) % _row_step(len(x)) if x.is_cpu else 0
        for part in x.split([len(x) - odd, odd]) if odd else [x]:
            torch.ops.aten.gelu_(part)
        return x


def onednn_int8(weight: Tensor, scales: Tensor) -> Matmul:
    """The matmul with an int8 weight, of rows that lie within 127 of zero and are rounded."""
    # The kernel ignores strides, and GPT's published weights are transposed views.
    packed = torch.ops.onednn.qlinear_prepack(weight.contiguous(), [_TYPICAL_ROWS, weight.size(1)])
    zeros = torch.zeros(len(weight), dtype=torch.long)

    def matmul(x: Tensor) -> Tensor:
        # Flipping the sign bit adds 128, and is cheaper than a cast to unsigned.
        unsigned = x.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return partial(_in_few_shapes, matmul)


@functools.cache
def safe_levels() -> int:
    """The largest integer weight that is safe, or 0. Without VNNI, pairs of products saturate."""
    ones = torch.ones(32, 64, device="cpu")
    with suppress(*_KERNEL_IS_MISSING):
        for levels in (127, 63):
            matmul = onednn_int8((levels * ones).to(torch.int8), torch.ones(32, device="cpu"))
            if (matmul(127 * ones) == 64 * 127 * levels).all():
                return levels
    return 0


class Int8Linear(nn.Module):
    """A linear layer in 8-bit integers, with a scale for each output and for each input row.

    A row's own scale keeps its outliers from blurring the other rows of its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight = weight.detach()
        scales = _largest(weight) / safe_levels()
        self._kernel = onednn_int8((weight / scales).round_().to(torch.int8), scales[:, 0])
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > (rows := max(_NUMBERS_PER_PASS // max(x.size(1), len(self._bias)), 256)):
            result = x.new_empty(len(x), len(self._bias))
            for part, place in zip(x.split(rows), result.split(rows), strict=True):
                self._matmul(part, place)
            return result
        return self._matmul(x, None) if len(x) else x.new_zeros(0, len(self._bias))

    def _matmul(self, x: Tensor, place: Tensor | None) -> Tensor:
        scales = _largest(x) / 127
        matmul = self._kernel(x * scales.reciprocal())
        return torch.addcmul(self._bias, matmul, scales, out=matmul if place is None else place)


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_(min=1e-30)


def has_int8() -> bool:
    return bool(native.library() or safe_levels())


def packed_linear(
    weight: Tensor, bias: Tensor | None, precision: str, few_rows: bool
) -> nn.Module | None:
    """A faster stand-in for a linear layer, if this machine has one."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    # For many rows, torch has kernels for units that the portable build does not use, as on Arm.
    torch_is_faster = chosen_build() == "portable" and (precision != "int8" or safe_levels())
    if native.library() and (few_rows or not torch_is_faster):
        return NativeLinear(weight, bias, precision)
    return Int8Linear(weight, bias) if precision == "int8" else None


def pack_linear_layers(model: nn.Module, precision: str = "fp32", few_rows: bool = False) -> None:
    """Replace a model's linear layers, one at a time so that no second copy builds up."""
    for name in [name for name, _ in model.named_modules() if name]:
        layer = model.get_submodule(name)
        if name_of(layer) == "gelu" and ".blocks." in name and not native.library():
            model.set_submodule(name, GeluInPlace())
        elif isinstance(layer, Linear):
            weight, bias = values_of(layer.weight), values_of(layer.bias)
            # A head's few matmuls cost nothing, and decide the answer.
            own = precision if ".blocks." in name else "fp32"
            if faster := packed_linear(weight, bias, own, few_rows):
                model.set_submodule(name, faster)
