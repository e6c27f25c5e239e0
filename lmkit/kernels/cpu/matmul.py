"""A linear layer on lmkit's own kernel. Its reference is `F.linear`."""

import ctypes
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.activations import NATIVE_ACTIVATIONS
from lmkit.kernels.cpu import native

FP32, FP16, INT8 = range(3)
FREE_ROWS = 6
"""A matmul for so many is one tile, and takes about as long as for one."""


class NativeLinear(nn.Module):
    """A linear layer with packed weights: int8, or fp16 if that changes none, or else fp32."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, int8: bool, kernels: ctypes.CDLL
    ) -> None:
        super().__init__()
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()
        self._kernels, self.outputs = kernels, len(weight)
        self.activation: str | None = None
        for self.format in [INT8] if int8 else [FP16, FP32]:
            self._layout = (self.format, *weight.shape)
            self._packed, fits = _pack(weight, self.format, kernels)
            if fits:
                break

    def forward(self, x: Tensor) -> Tensor:
        _, outputs, inputs = self._layout
        if x.dtype != torch.float32 or x.shape[1:] != (inputs,) or not x.is_cpu:
            raise TypeError(f"expected rows of {inputs} fp32 numbers, not {x.dtype} {x.shape}")
        x = x if x.stride(1) == 1 else x.contiguous()
        y = x.new_empty(rows := x.size(0), outputs)
        self._kernels.matmul(
            *(self._packed.data_ptr(), *self._layout, self._bias.data_ptr()),
            *(NATIVE_ACTIVATIONS.index(self.activation), x.data_ptr(), rows, x.stride(0)),
            *(y.data_ptr(), torch.get_num_threads()),
        )
        return y

    def weight_rows(self, outputs: Tensor) -> Tensor:
        """Those of the weight that it was made from, unless that is now in int8."""
        _, count, inputs = self._layout
        wanted = outputs.long().contiguous()
        rows = self._bias.new_empty(*wanted.shape, inputs)
        places = (wanted.data_ptr(), wanted.numel(), rows.data_ptr())
        if not self._kernels.unpack(self._packed.data_ptr(), *self._layout, *places):
            raise IndexError(f"the weight has {count} rows")
        return rows


class NativeEmbedding(nn.Module):
    """Looks tokens up in the layer that makes the logits, so that their table is kept once."""

    def __init__(self, layer: NativeLinear) -> None:
        super().__init__()
        self._layer = layer

    def forward(self, ids: Tensor) -> Tensor:
        return self._layer.weight_rows(ids)

    @cached_property
    def weight(self) -> Tensor:
        return self(torch.arange(self._layer.outputs))


def _pack(weight: Tensor, format: int, kernels: Any) -> tuple[Tensor, bool]:
    """With whether the format can hold the weight."""
    layout = (format, *weight.shape)
    packed = weight.new_empty(kernels.packed_bytes(*layout), dtype=torch.uint8)
    source = (weight.data_ptr(), *weight.stride(), torch.get_num_threads())
    return packed, bool(kernels.pack(packed.data_ptr(), *layout, *source))


def packed_weight(weight: Tensor) -> Tensor:
    return _pack(weight, FP32, native.library())[0]


def native_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    total: Tensor | None = None,
    packed: Tensor | None = None,
) -> Tensor:
    """`F.linear` for a weight that changes. It adds to a `total` in the place of a bias.

    Several matmuls can share the weight's `packed_weight`.
    """
    kernels: Any = native.library()
    (outputs, inputs), threads = weight.shape, torch.get_num_threads()
    x = x if 1 in x.stride() else x.contiguous()
    y = x.new_empty(len(x), outputs) if total is None else total
    bias = x.new_zeros(outputs) if bias is None else bias.contiguous()
    assert (x.shape, bias.shape, y.shape) == ((len(x), inputs), (outputs,), (len(x), outputs))
    assert y.is_contiguous()
    packed = packed_weight(weight) if packed is None else packed
    kernels.strided_matmul(
        *(packed.data_ptr(), outputs, inputs, bias.data_ptr() if total is None else None),
        *(x.data_ptr(), len(x), *x.stride(), y.data_ptr(), threads),
    )
    return y
