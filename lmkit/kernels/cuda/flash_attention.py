"""Attention on packed rows, with no padding and no mask: FlashAttention's variable-length form.

torch's public `varlen_attn` wraps the same kernel, but leaves out the dropout that the papers use.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.kernels.offsets import sequence_offsets
from lmkit.kernels.self_check import agrees
from lmkit.runtime.devices import in_fp32, to_device, traits_of


class SequenceOffsets(NamedTuple):
    """Where each sequence's rows start, and where the last one's end."""

    starts: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: np.ndarray, device: torch.device) -> Self:
        starts = sequence_offsets(lengths).astype(np.int32)
        return cls(to_device(starts, device), int(lengths.max()))


def flash_attention(
    qkv: Iterable[Tensor],
    offsets: tuple[SequenceOffsets, SequenceOffsets],
    rate: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """(rows, heads, head width) in and out. `offsets` are those of the queries and of the keys."""
    starts, longest = zip(*offsets, strict=True)
    reach = -1 if window is None else window
    sides = {"window_size_left": reach, "window_size_right": 0 if causal else reach}
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(*qkv, *starts, *longest, rate, causal, False, scale=scale, **sides)[0]


def has_flash(device: torch.device) -> bool:
    """Ask outside any block: one that is run twice must save the same tensors both times."""
    is_wanted = traits_of(device).may_have_flash and torch.is_autocast_enabled(device.type)
    return is_wanted and agrees("FlashAttention", device, _try_flash)


def compiles_flash(device: torch.device) -> bool:
    return has_flash(device) and agrees("Compiled FlashAttention", device, _try_compiled_flash)


def suits_flash(head_width: int) -> bool:
    return head_width % 8 == 0 and head_width <= 128


def takes_flash(query: Tensor) -> bool:
    return query.dtype.itemsize == 2 and suits_flash(query.size(2))


def _try_flash(device: torch.device) -> None:
    _compare(flash_attention, device)


def _try_compiled_flash(device: torch.device) -> None:
    _compare(torch.compile(flash_attention, dynamic=True), device)


def _compare(kernel: Callable[..., Tensor], device: torch.device) -> None:
    lengths, dtype = np.array([5, 1, 70]), torch.get_autocast_dtype(device.type)
    owners, places = torch.from_numpy(np.repeat([0, 1, 2], lengths)), torch.arange(lengths.sum())
    offsets, distances = SequenceOffsets.of(lengths, device), places - places[:, None]
    values = torch.randn(3, len(places), 2, 16, generator=torch.Generator().manual_seed(0))
    values = values.to(dtype).float()
    own_draws = torch.random.fork_rng([device], device_type=device.type)
    with torch.enable_grad(), in_fp32(device), own_draws:
        for causal, window in ((False, None), (True, None), (False, 9), (True, 9)):
            seen = (owners[:, None] == owners) & (distances.abs() <= (window or len(places)))
            seen &= (distances <= 0) | (not causal)
            plain, fast = values.clone().requires_grad_(), values.to(device, dtype).requires_grad_()
            query, key, value = plain.transpose(1, 2)
            expected = F.scaled_dot_product_attention(query, key, value, seen, scale=0.2)
            found = kernel(fast, (offsets, offsets), 0.0, causal, 0.2, window).transpose(0, 1)
            ours = tuple(each.float().cpu() for each in _with_gradient(found, fast))
            torch.testing.assert_close(ours, _with_gradient(expected, plain), rtol=0.05, atol=0.1)
        ones = torch.ones_like(fast).requires_grad_()
        kept, gradient = _with_gradient(kernel(ones, (offsets, offsets), 0.5), ones)
        spread, mean = torch.std_mean(kept.float())
        if not (abs(mean - 1) < 0.1 < spread and gradient.isfinite().all()):
            raise ValueError("its dropout is wrong")


def _with_gradient(output: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    return output.detach(), torch.autograd.grad(output.float().square().sum() / 2, inputs)[0]
