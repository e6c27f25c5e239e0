"""Weights in the layout of lmkit's own matmul, and that matmul. Its reference is `F.linear`."""

import ctypes
from typing import Any, cast

import torch
from torch import Tensor

from lmkit.kernels.cpu import native

FORMATS = ("fp32", "fp16", "bf16", "int8")
"""As weights.h numbers them. fp16 only stores a weight: its arithmetic is fp32's."""
FREE_ROWS = 6
"""A matmul for so many is one tile, and takes about as long as for one."""


class LinearFields(ctypes.Structure):
    """`Linear` in matmul.h has the same fields."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("packed", "bias")] + [
        (name, ctypes.c_int64) for name in ("format", "outputs", "inputs")
    ]


class PackedWeight:
    """A weight of (outputs, inputs), laid out for the build of the kernels that is in use."""

    def __init__(self, weight: Tensor, format: str = "fp32") -> None:
        self.kernels = cast(Any, native.library())
        self.format, (self.outputs, self.inputs) = format, weight.shape
        self._layout = (FORMATS.index(format), *weight.shape)
        self._bytes = weight.new_empty(self.kernels.packed_bytes(*self._layout), dtype=torch.uint8)
        source = (weight.data_ptr(), *weight.stride(), torch.get_num_threads())
        self.is_whole = bool(self.kernels.pack(self._bytes.data_ptr(), *self._layout, *source))
        """Packing in fp16 stops at the first number that it would change."""

    def fields(self, bias: Tensor | None) -> LinearFields:
        """They hold only while this and the bias are alive."""
        place = None if bias is None else bias.data_ptr()
        return LinearFields(self._bytes.data_ptr(), place, *self._layout)

    def rows(self, outputs: Tensor) -> Tensor:
        """Those of the weight that it was made from, if that is in fp32 or fp16."""
        wanted = outputs.long().contiguous()
        rows = wanted.new_empty(*wanted.shape, self.inputs, dtype=torch.float32)
        places = (wanted.data_ptr(), wanted.numel(), rows.data_ptr())
        if not self.kernels.unpack(self._bytes.data_ptr(), *self._layout, *places):
            raise IndexError(f"the weight has {self.outputs} rows")
        return rows


def native_matmul(
    x: Tensor, weight: PackedWeight, bias: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    """`F.linear` for training, where `x` may be transposed. It adds to any `total`, for no bias."""
    outputs, inputs = weight.outputs, weight.inputs
    x = x if 1 in x.stride() else x.contiguous()
    y = x.new_empty(len(x), outputs) if total is None else total
    bias = x.new_zeros(outputs) if bias is None else bias.contiguous()
    assert (x.shape, bias.shape, y.shape) == ((len(x), inputs), (outputs,), (len(x), outputs))
    assert y.is_contiguous()
    fields = weight.fields(bias if total is None else None)
    weight.kernels.matmul(
        ctypes.addressof(fields),
        *(x.data_ptr(), len(x), *x.stride(), y.data_ptr(), torch.get_num_threads()),
    )
    return y
