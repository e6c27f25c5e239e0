"""Logits in fp32, whatever precision their matmul is taken in.

GPT-2's lie near -100, where bf16 steps by 0.5, so rounding them changes which token is likeliest.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.kernels.linear import linear
from lmkit.kernels.self_check import agrees
from lmkit.runtime.devices import traits_of


def for_matmul(embedding: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A token table in autocast's precision, if that is on, and its bias.

    Taking the mean row from every row changes no probability, and leaves far less to be rounded.
    Both may gain rows of zeros, to a size that suits the device. The caller drops their logits.
    """
    if not torch.is_autocast_enabled(embedding.device.type):
        return embedding, bias
    narrow = (embedding - embedding.mean(0)).to(torch.get_autocast_dtype(embedding.device.type))
    if not (more := -len(embedding) % traits_of(embedding.device).vocabulary_multiple):
        return narrow, bias
    return F.pad(narrow, (0, 0, 0, more)), None if bias is None else F.pad(bias, (0, more))


def _with_fp32_result(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)


@functools.cache
def _trial_in(dtype: torch.dtype) -> Callable[[torch.device], None]:
    """In the precision that is in use, as an older card has no bf16."""

    def trial(device: torch.device) -> None:
        x = torch.arange(256.0, device=device).view(16, 16)
        found = _with_fp32_result(x.to(dtype), x.to(dtype))
        torch.testing.assert_close(found, x @ x.T, rtol=1e-3, atol=0)

    return trial


def fp32_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` in the weight's precision, with a result that is never rounded to it."""
    with torch.autocast(x.device.type, enabled=False):
        if weight.dtype == torch.float32:
            return linear(x.float(), weight, bias)
        x = x.to(weight.dtype)
        is_direct = x.is_cuda and not (torch.is_grad_enabled() and x.requires_grad)
        if is_direct and agrees("A matmul with an fp32 result", x.device, _trial_in(x.dtype)):
            y = _with_fp32_result(x, weight)
        else:
            y = linear(x.float(), weight.float())
        return y if bias is None else y + bias
