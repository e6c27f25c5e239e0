"""Weights that stay in their file until they are needed.

Packing then holds one layer's plain weights at a time. A memory map would do the same, but it
kills the process if the file is cut short.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def defer(slot: nn.Parameter, read: Callable[[], Tensor]) -> None:
    """`slot` is on the meta device."""
    vars(slot)["read"] = read


def values_of(weight: Any) -> Any:
    """A weight's numbers, whether it has been read or not. None stays None."""
    return weight.read() if hasattr(weight, "read") else weight


def read_weights(module: nn.Module, place: Callable[[Tensor], Tensor] = lambda x: x) -> None:
    """Read those that are still in their files, one at a time. `place` may move or narrow each."""
    for part in module.modules():
        for name, slot in list(part.named_parameters(recurse=False)):
            if slot.is_meta:
                # A copy, since the alignment of a file's buffer would change how sums round.
                values = place(values_of(slot).clone(memory_format=torch.contiguous_format))
                setattr(part, name, nn.Parameter(values, slot.requires_grad))
