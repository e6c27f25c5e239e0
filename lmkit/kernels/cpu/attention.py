"""Attention over packed sequences on lmkit's own kernel, with dropout and with its gradient."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.cpu import native
from lmkit.kernels.dropout import draw_seed
from lmkit.kernels.offsets import sequence_offsets


class _Job(ctypes.Structure):
    """sequences.h has the same fields."""

    _fields_ = [
        (name, kind)
        for kind, names in (
            (ctypes.c_void_p, "query_edges key_edges"),
            (ctypes.c_int64, "sequences heads width is_causal in_bf16 seed"),
            (ctypes.c_float, "scale rate"),
            (ctypes.c_void_p, "queries keys values"),
            (ctypes.c_int64, "query_stride key_stride value_stride"),
            (ctypes.c_void_p, "results grad_queries grad_keys grad_values by_distance"),
            (ctypes.c_int64, "reach window"),
        )
        for name in names.split()
    ]


def native_attention(
    qkv: Iterable[Tensor],
    lengths: tuple[np.ndarray, np.ndarray],
    rate: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    in_bf16: bool = False,
    by_distance: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """(rows, heads, head width) in and out. `lengths` are the queries' and the keys'.

    Without dropout, no sequence's result depends on another sequence. The last three arguments
    are for inference. `by_distance` has a row for each head, or one for all, of what is added to a
    score. It runs over every key's position less a query's, and hides the keys beyond `window`.
    """
    query, key, value = map(native.in_rows, qkv)
    edges = query_edges, key_edges = sequence_offsets(lengths[0]), sequence_offsets(lengths[1])
    assert len(query) == query_edges[-1]
    assert key.shape == value.shape == (key_edges[-1], *query.shape[1:])
    assert query.dtype == key.dtype == value.dtype == torch.float32
    assert not causal or np.array_equal(*lengths)
    if in_bf16 or by_distance is not None:
        assert not (torch.is_grad_enabled() and query.requires_grad)
    settings = (len(lengths[1]), *query.shape[1:], causal, in_bf16)
    settings += (draw_seed() if rate else 0, scale or query.size(2) ** -0.5, rate)
    relative = {}
    if by_distance is not None:
        # The kernel's lanes run over queries, along which the distance falls.
        table = by_distance.float().expand(query.size(1), -1).flip(1).contiguous()
        reach = table.size(1) // 2
        assert reach >= lengths[0].max() - 1
        relative = {"by_distance": table.data_ptr(), "reach": reach}
        relative["window"] = reach if window is None else window
    return _Attention.apply(query, key, value, edges, settings, relative)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        *qkv, ctx.edges, ctx.settings, ctx.relative = given
        ctx.save_for_backward(*qkv)
        _run(ctx, qkv, result := qkv[0].new_empty(qkv[0].shape))
        return result

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        qkv = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in qkv]
        _run(ctx, qkv, grad_result.contiguous(), *gradients)
        return *gradients, None, None, None


def _run(ctx: Any, qkv: list[Tensor], *results: Tensor) -> None:
    job = _Job(
        *(each.ctypes.data for each in ctx.edges),
        *ctx.settings,
        *(x.data_ptr() for x in qkv),
        *(x.stride(0) for x in qkv),
        *(x.data_ptr() for x in results),
        **ctx.relative,
    )
    kernels: Any = native.library()
    if not kernels.attend_within_sequences(ctypes.addressof(job), torch.get_num_threads()):
        raise MemoryError
