# mypy: disable-error-code="no-untyped-def"
"""The GPU's kernel for vocabulary_loss.py. It reads each logit twice, and writes it once."""

import triton
import triton.language as tl
from torch import Tensor

_LOGITS_AT_ONCE = 4096


@triton.jit
def _cross_entropy(
    logits, targets, nll, spread, smoothing, stride, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    number = tl.program_id(0).to(tl.int64)
    row, target = logits + number * stride, tl.load(targets + number)
    # Each lane keeps its own maximum, so that only the end needs an exchange between them.
    top, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    plain, gold = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, SIZE, BLOCK):
        places = first + tl.arange(0, BLOCK)
        values = tl.load(row + places, places < SIZE, float("-inf"))
        higher = tl.maximum(top, values)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(values - higher)
        plain += tl.where(places < SIZE, values, 0.0)
        gold += tl.where(places == target, values, 0.0)
    highest = tl.max(top, 0)
    log_total = highest + tl.log(tl.sum(total * tl.exp(top - highest), 0))
    tl.store(nll + number, log_total - tl.sum(gold, 0))
    tl.store(spread + number, log_total - tl.sum(plain, 0) / SIZE)
    for first in range(0, SIZE, BLOCK):
        places = first + tl.arange(0, BLOCK)
        chances = tl.exp(tl.load(row + places, places < SIZE, 0.0) - log_total)
        wanted = tl.where(places == target, 1 - smoothing, 0.0) + smoothing / SIZE
        tl.store(row + places, chances - wanted, places < SIZE)


def triton_cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, nll: Tensor, spread: Tensor
) -> None:
    given = (logits, targets.contiguous(), nll, spread, float(smoothing))
    _cross_entropy[(len(logits),)](
        *given, logits.stride(0), logits.size(1), _LOGITS_AT_ONCE, num_warps=8
    )
