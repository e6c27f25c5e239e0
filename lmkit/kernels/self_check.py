"""A fast path that depends on the machine proves itself before it is used."""

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch

from lmkit.progress import log


@functools.cache
def agrees(name: str, device: torch.device, trial: Callable[[torch.device], None]) -> bool:
    """`trial` raises unless the fast path agrees with its reference on a small input."""
    try:
        trial(device)
    except Exception as error:  # A kernel that is missing or wrong can raise anything.
        reason = str(error).partition("\n")[0]
        log.warning("%s does not work on %s (%s); using a slower way", name, device, reason)
        return False
    return True


@functools.cache
def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and bool(find_spec("triton"))
