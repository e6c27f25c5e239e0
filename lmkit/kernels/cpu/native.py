"""Loads lmkit's own CPU kernels. setup.py builds the C++ in csrc/ for each kind of processor.

Where it could not, or where LMKIT_KERNELS is `torch`, `library` is None and torch does the work.
"""

import ctypes
import functools

import torch
from torch import Tensor, nn

from lmkit.progress import log
from lmkit.runtime.processor import chosen_build, file_of, usable_builds

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
_ARGUMENTS = {
    "packed_bytes": "iii",
    "pack": "piiipiii",
    "unpack": "piiipip",
    "matmul": "ppiiipi",
    "apply_layers": "ppiippi",
    "apply_block": "ppiipi",
    "attend": "piiipiipiipiipif",
    "attend_within_sequences": "pi",
    "drop": "pppiiiif",
    "activate": "ppiiiii",
    "activate_backward": "pppiiiii",
    "rotate": "ppppiiiiif",
    "cross_entropy": "ppppiiif",
    "write_cache": "piipipipii",
    "log_softmax": "piii",
    "candidates": "ppiiiippi",
}


@functools.cache
def _opened(build: str) -> ctypes.CDLL | None:
    try:
        # torch has loaded its OpenMP library by now, so there is only one team of threads.
        opened = ctypes.CDLL(file_of(build))
        for name, letters in _ARGUMENTS.items():
            function = getattr(opened, name)
            function.argtypes, function.restype = [_TYPES[x] for x in letters], _TYPES["i"]
    except (OSError, AttributeError) as error:
        log.warning("cannot load the native kernels (%s); install lmkit again", error)
        return None
    return opened


def library() -> ctypes.CDLL | None:
    return None if (build := chosen_build()) == "torch" else _opened(build)


def kernels_for(*tensors: Tensor) -> ctypes.CDLL | None:
    """They take fp32 on a CPU, and a compiler cannot see into them."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return None
    is_plain = all(
        type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.numel()
        for x in tensors
    )
    return library() if is_plain else None


def description() -> str:
    if (build := chosen_build()) != "torch":
        return f"native, {build}"
    reason = "as LMKIT_KERNELS asks" if usable_builds() else "as lmkit was built without a compiler"
    return f"torch's own, {reason}"


def in_rows(x: Tensor) -> Tensor:
    """(rows, heads, head width) as the kernels take it: only the rows may lie apart."""
    return x if x.stride()[1:] == (x.size(2), 1) else x.contiguous()
