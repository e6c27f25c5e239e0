"""Dropout that does not spend its time drawing random numbers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 1 << 16


def dropout(x: Tensor, rate: float) -> Tensor:
    """On a CPU, torch draws a double per element, serially. One 64-bit draw serves four here."""
    if rate == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    # NumPy's generator is the faster, and torch's seeds it so that a block can be run again.
    words = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw((x.numel() + 3) // 4)
    draws = torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
    kept = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)
    return x * kept.mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def active_rate(self) -> float:
        return self.rate if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.active_rate)
