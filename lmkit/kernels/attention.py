"""Attention over one rectangle of queries and keys, and natively over packed sequences."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.kernels import native
from lmkit.kernels.dropout import dropout
from lmkit.kernels.self_check import agrees


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    rate: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """(sequences, heads, length, head width) in and out. `bias` is added to each score."""
    bias = None if bias is None else bias.to(query.dtype)
    is_fused = not query.is_cpu or rate == 0
    if causal and (bias is not None or not is_fused):
        later = query.new_full((query.size(2), key.size(2)), -torch.inf).triu_(1)
        bias, causal = later if bias is None else bias + later, False
    if is_fused:
        return F.scaled_dot_product_attention(query, key, value, bias, rate, causal, scale=scale)
    # torch's fused CPU kernel takes no dropout.
    scores = (query * (scale or query.size(-1) ** -0.5)) @ key.transpose(-1, -2)
    if bias is not None:
        scores += bias
    return dropout(scores.softmax(-1), rate) @ value


def takes_native(query: Tensor) -> bool:
    """It is for inference in fp32 on a CPU, and has no gradient."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or query.dtype != torch.float32:
        return False
    is_there = query.is_cpu and native.library()
    return bool(is_there) and agrees("Native attention in sequences", query.device, _try_native)


def native_attention(
    qkv: Iterable[Tensor], lengths: np.ndarray, causal: bool, scale: float | None
) -> Tensor:
    """(rows, heads, head width) in and out. No sequence's result depends on another's length."""
    query, key, value = map(native.in_rows, qkv)
    edges, kernels = np.cumsum([0, *lengths], dtype=np.int64), native.library()
    assert kernels
    assert query.shape == key.shape == value.shape == (edges[-1], *query.shape[1:])
    assert query.dtype == key.dtype == value.dtype == torch.float32
    result = query.new_empty(query.shape)
    if not kernels.attend_within_sequences(
        *(edges.ctypes.data, len(lengths), int(lengths.max()), *query.shape[1:]),
        *(part for x in (query, key, value) for part in (x.data_ptr(), x.stride(0))),
        *(result.data_ptr(), causal, torch.get_num_threads(), scale or query.size(2) ** -0.5),
    ):
        raise MemoryError
    return result


def _try_native(device: torch.device) -> None:
    qkv = torch.arange(3 * 70 * 48.0, device=device).square().sin().view(3, 70, 2, 24)
    with torch.autocast(device.type, enabled=False):
        for causal in (False, True):
            found = native_attention(qkv, np.array([70]), causal, None)
            query, key, value = qkv.transpose(1, 2)
            expected = attention(query, key, value, None, 0.0, causal).transpose(0, 1)
            if not (found - expected).abs().max() < 1e-4:
                raise ValueError("its results are wrong")
