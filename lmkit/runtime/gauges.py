"""What a device can do at best, and how full it has been."""

import time

import torch

from lmkit.runtime.devices import Placement


def peak_rate(placement: Placement, size: int) -> float:
    """Operations a second in the fastest of a few matmuls of square matrices."""
    matrix, seconds = torch.ones(size, size, device=placement.device, dtype=placement.dtype), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def peak_gigabytes(device: torch.device) -> float:
    """The most that this process's tensors have held."""
    return torch.get_device_module(device).max_memory_allocated(device) / 1e9
