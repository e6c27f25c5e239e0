"""Attention of a few queries over entries of a cache, which is (entries, 2, heads, head width).

Queries come in equal groups. Each group has a row of entry numbers, which starts with any padding.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lmkit.kernels.attention import attention
from lmkit.kernels.cpu import native
from lmkit.kernels.self_check import agrees, has_triton

BLANK = 0
"""The entry that pads. It holds zeros, and no query sees it."""
_GATHERED_ON_A_CPU = 1 << 20

Kernel = Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]


def attend(
    query: Tensor, cache: Tensor, entries: Tensor, scale: float | None, bias: Tensor | None = None
) -> Tensor:
    """(rows, heads, head width) in and out. `bias` is (groups, heads, entries of a group)."""
    kernel = kernel_for(query.device, query.dtype)
    return kernel(query, cache, entries, scale or query.size(2) ** -0.5, bias)


def write_cache(cache: Tensor, entries: Tensor, key: Tensor, value: Tensor) -> None:
    """Writes each row's key and value into its entry."""
    if kernel_for(key.device, key.dtype) is native_attend:
        native_write_cache(cache, entries, key, value)
    else:
        cache.index_copy_(0, entries, torch.stack([key, value], 1).to(cache.dtype))


def kernel_for(device: torch.device, dtype: torch.dtype) -> Kernel:
    if device.type == "cpu" and dtype == torch.float32 and native.library():
        return native_attend
    if has_triton(device):
        return _triton() if agrees("Triton's attention", device, _try_triton) else reference
    return reference


def reference(
    query: Tensor, cache: Tensor, entries: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    added = torch.where(entries == BLANK, -torch.inf, 0.0)[:, None]
    added = (added if bias is None else added + bias).unsqueeze(2)
    query = query.unflatten(0, (len(entries), -1)).transpose(1, 2)
    # What is gathered should still be in the processor's cache when it is read.
    per_group = entries.size(1) * cache[0].numel()
    groups = max(_GATHERED_ON_A_CPU // per_group, 1) if query.is_cpu else len(entries)
    parts = []
    for queries, numbers, own in zip(
        *(x.split(groups) for x in (query, entries, added)), strict=True
    ):
        gathered = cache.index_select(0, numbers.flatten()).unflatten(0, numbers.shape)
        keys, values = gathered.to(query.dtype).permute(2, 0, 3, 1, 4)
        parts.append(attention(queries, keys, values, own, scale=scale).transpose(1, 2))
    return torch.cat(parts).flatten(0, 1)


def native_attend(
    query: Tensor, cache: Tensor, entries: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    query, entries, (groups, count) = native.in_rows(query), entries.contiguous(), entries.shape
    result, (rows, heads, width) = query.new_empty(query.shape), query.shape
    added: tuple[int | None, ...] = (None, 0, 0)
    if bias is not None:
        bias = bias.float().contiguous().expand(groups, heads, count)
        added = (bias.data_ptr(), *bias.stride()[:2])
    kernels = native.library()
    assert kernels
    assert cache.shape[2:] == (heads, width)
    if not kernels.attend(
        *(cache.data_ptr(), cache.element_size(), heads, width, entries.data_ptr(), groups, count),
        *(query.data_ptr(), rows // groups, query.stride(0), *added),
        *(result.data_ptr(), torch.get_num_threads(), scale),
    ):
        raise MemoryError
    return result


def native_write_cache(cache: Tensor, entries: Tensor, key: Tensor, value: Tensor) -> None:
    key = native.in_rows(key)
    value = native.in_rows(value)
    entries = entries.contiguous()
    kernels = native.library()
    assert kernels
    assert key.shape == value.shape == (*entries.shape, *cache.shape[2:])
    kernels.write_cache(
        *(cache.data_ptr(), cache.element_size(), cache.stride(1), entries.data_ptr(), key.size(0)),
        *(
            key.data_ptr(),
            key.stride(0),
            value.data_ptr(),
            value.stride(0),
            torch.get_num_threads(),
        ),
    )


def _triton() -> Kernel:
    from lmkit.kernels.cuda.triton_attention import triton_attend

    return triton_attend


def _try_triton(device: torch.device) -> None:
    _compare(_triton(), device, torch.float32, 1e-4)
    _compare(_triton(), device, torch.float16, 0.02)


def _compare(kernel: Kernel, device: torch.device, dtype: torch.dtype, tolerance: float) -> None:
    numbers = torch.arange(90 * 256.0, device=device).square().sin().to(dtype)
    cache, query = numbers.view(90, 2, 2, 64), numbers[: 6 * 128].flip(0).view(6, 2, 64)
    entries = torch.arange(-60, 90, device=device).clamp(min=BLANK).view(2, 75)
    with torch.autocast(device.type, enabled=False):
        for bias in (None, numbers[:300].view(2, 2, 75)):
            found, expected = (way(query, cache, entries, 0.3, bias) for way in (kernel, reference))
            if not (found - expected).abs().max() < tolerance:
                raise ValueError("its results are wrong")
