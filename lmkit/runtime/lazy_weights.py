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


def _aligned(values: Tensor) -> Tensor:
    """A copy, since the alignment of a file's buffer would change how sums round."""
    return values.clone(memory_format=torch.contiguous_format)


def read_weights(module: nn.Module, place: Callable[[Tensor], Tensor] = _aligned) -> None:
    """Read those that are still in their files, one at a time. `place` gives each its memory."""
    for part in module.modules():
        for name, slot in list(part.named_parameters(recurse=False)):
            if slot.is_meta:
                setattr(part, name, nn.Parameter(place(values_of(slot)), slot.requires_grad))
