"""Logits in fp32, whatever precision their matmul is taken in.

GPT-2's lie near -100, where bf16 steps by 0.5, so rounding them changes which token is likeliest.
"""

import torch
from torch import Tensor

from lmkit.kernels.linear import linear
from lmkit.kernels.self_check import agrees


def for_matmul(embedding: Tensor) -> Tensor:
    """A token table in autocast's precision, if that is on.

    Taking the mean row from every row changes no probability, and leaves far less to be rounded.
    """
    if not torch.is_autocast_enabled(embedding.device.type):
        return embedding
    return (embedding - embedding.mean(0)).to(torch.get_autocast_dtype(embedding.device.type))


def _with_fp32_result(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _try_fp32_result(device: torch.device) -> None:
    x = torch.arange(256.0, device=device).view(16, 16)
    torch.testing.assert_close(
        _with_fp32_result(x.bfloat16(), x.bfloat16()), x @ x.T, rtol=1e-3, atol=0
    )


def fp32_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` in the weight's precision, with a result that is never rounded to it."""
    with torch.autocast(x.device.type, enabled=False):
        if weight.dtype == torch.float32:
            return linear(x.float(), weight, bias)
        x = x.to(weight.dtype)
        is_direct = x.is_cuda and not (torch.is_grad_enabled() and x.requires_grad)
        if is_direct and agrees("A matmul with an fp32 result", x.device, _try_fp32_result):
            y = _with_fp32_result(x, weight)
        else:
            y = linear(x.float(), weight.float())
        return y if bias is None else y + bias
