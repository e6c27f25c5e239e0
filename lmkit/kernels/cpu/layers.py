"""Inference on lmkit's own kernels: a linear layer, several layers in one pass, or a block."""

import ctypes
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.kernels.activations import NATIVE_ACTIVATIONS
from lmkit.kernels.cpu.matmul import LinearFields, PackedWeight

Norm = nn.LayerNorm | nn.RMSNorm


class _NormFields(ctypes.Structure):
    """`Norm` in layers.h has the same fields."""

    _fields_ = (
        ("weight", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("is_centred", ctypes.c_int64),
        ("eps", ctypes.c_float),
    )


class _LayersFields(ctypes.Structure):
    """`Layers` in layers.h has the same fields."""

    _fields_ = (
        ("before", _NormFields),
        ("inner", LinearFields),
        ("activation", ctypes.c_int64),
        ("is_gated", ctypes.c_int64),
        ("output", LinearFields),
        ("after", _NormFields),
    )


class _BlockFields(ctypes.Structure):
    """`Block` in block.cpp has the same fields."""

    _fields_ = (
        ("layers", ctypes.c_void_p * 3),
        ("heads", ctypes.c_int64),
        ("attends_in_bf16", ctypes.c_int64),
        ("scale", ctypes.c_float),
    )


class NativeLinear(nn.Module):
    """A linear layer with a packed weight. In fp32 that is kept in fp16, if no number changes."""

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str) -> None:
        super().__init__()
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()
        self.packed = PackedWeight(weight, "fp16" if precision == "fp32" else precision)
        if not self.packed.is_whole:
            self.packed = PackedWeight(weight, precision)
        self.fields = self.packed.fields(self._bias)
        self._alone = FusedLayers(self)

    def forward(self, x: Tensor) -> Tensor:
        return self._alone(x)


class FusedLayers:
    """after(residual + output(activation(inner(before(x))))), in one pass over the rows.

    Only `output` has to be given. The layers must outlive this, and their weights stay in place.
    """

    def __init__(
        self,
        output: NativeLinear,
        inner: NativeLinear | None = None,
        activation: str | None = None,
        gated: bool = False,
        before: Norm | None = None,
        after: Norm | None = None,
    ) -> None:
        self.kernels, self._kept = output.packed.kernels, list[Tensor]()
        self.inputs, self.outputs = (inner or output).packed.inputs, output.packed.outputs
        assert not inner or (activation and inner.packed.outputs == output.packed.inputs << gated)
        self.fields = _LayersFields(
            self._norm_fields(before, self.inputs),
            inner.fields if inner else LinearFields(),
            NATIVE_ACTIVATIONS.index(activation),
            gated,
            output.fields,
            self._norm_fields(after, self.outputs),
        )

    def _norm_fields(self, norm: Norm | None, width: int) -> _NormFields:
        if not norm:
            return _NormFields()
        bias = getattr(norm, "bias", None)
        both = torch.stack([norm.weight, norm.weight * 0 if bias is None else bias]).float()
        assert both.shape == (2, width)
        self._kept.append(both)
        return _NormFields(*map(Tensor.data_ptr, both), isinstance(norm, nn.LayerNorm), norm.eps)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.dtype != torch.float32 or x.shape[1:] != (self.inputs,) or not x.is_cpu:
            raise TypeError(f"expected rows of {self.inputs} in fp32, not {x.dtype} {x.shape}")
        x, added = x if x.stride(1) == 1 else x.contiguous(), None
        y = x.new_empty(rows := x.size(0), self.outputs)
        if residual is not None:
            assert (residual.shape, residual.dtype) == (y.shape, y.dtype)
            added = (residual := residual.contiguous()).data_ptr()
        if not self.kernels.apply_layers(
            ctypes.addressof(self.fields),
            *(x.data_ptr(), rows, x.stride(0), added, y.data_ptr(), torch.get_num_threads()),
        ):
            raise MemoryError
        return y


class FusedBlock:
    """A block whose self-attention lies between `qkv` and `output`, and has no mask or bias."""

    def __init__(
        self, layers: tuple[FusedLayers, ...], heads: int, scale: float | None, in_bf16: bool
    ) -> None:
        self._layers = qkv, output, feed_forward = layers
        self._kernels, self._width = qkv.kernels, qkv.inputs
        assert qkv.outputs == 3 * output.inputs
        assert self._width == output.outputs == feed_forward.inputs == feed_forward.outputs
        places = tuple(ctypes.addressof(each.fields) for each in layers)
        scale = scale or (output.inputs // heads) ** -0.5
        self._fields = _BlockFields(places, heads, in_bf16, scale)

    def __call__(self, x: Tensor, edges: np.ndarray, causal: bool) -> Tensor:
        """It overwrites `x`."""
        assert x.shape == (edges[-1], self._width)
        assert (x.dtype, edges.dtype) == (torch.float32, np.int64)
        x = x.contiguous()
        if not self._kernels.apply_block(
            *(ctypes.addressof(self._fields), edges.ctypes.data, len(edges) - 1, causal),
            *(x.data_ptr(), torch.get_num_threads()),
        ):
            raise MemoryError
        return x


class NativeEmbedding(nn.Module):
    """Looks tokens up in the layer that makes the logits, so that their table is kept once."""

    def __init__(self, layer: NativeLinear) -> None:
        super().__init__()
        self._packed = layer.packed

    def forward(self, ids: Tensor) -> Tensor:
        return self._packed.rows(ids)

    @cached_property
    def weight(self) -> Tensor:
        return self(torch.arange(self._packed.outputs))
