"""Attention over one rectangle of queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.kernels.dropout import dropout


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    rate: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """(sequences, heads, length, head width) in and out. `bias` is 0 or -inf for each pair."""
    bias = None if bias is None else bias.to(query.dtype)
    if not query.is_cpu or (rate == 0 and key.stride(-1) == 1):
        return F.scaled_dot_product_attention(query, key, value, bias, rate, is_causal=causal)
    # torch's fused CPU kernel takes neither dropout nor keys that are stored by column.
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-1, -2)
    if causal:
        bias = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    if bias is not None:
        scores += bias
    return dropout(scores.softmax(-1), rate) @ value


def lay_out_for_few_queries(keys: Tensor) -> Tensor:
    """A CPU reads keys by column at twice the speed."""
    return keys.mT.contiguous().mT if keys.is_cpu else keys.contiguous()
