"""Loads lmkit's own CPU kernels. setup.py builds the C++ in csrc/ for each kind of processor.

Where it could not, or where LMKIT_KERNELS is `torch`, `library` is None and torch does the work.
"""

import ctypes
import functools
import os
from importlib.machinery import PathFinder
from pathlib import Path

import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.progress import log

BUILDS = ("portable", "avx2", "avx512", "vnni")
"""A processor that can run one of them can run those before it."""
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
_ARGUMENTS = {
    "extensions": "",
    "packed_bytes": "iii",
    "pack": "piiipiii",
    "unpack": "piiipip",
    "matmul": "piiipipiipi",
    "attend": "piiipiipiipiipif",
    "strided_matmul": "piippiiipi",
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
    if not (found := PathFinder.find_spec(f"_{build}", [str(Path(__file__).parent)])):
        return None
    try:
        # torch has loaded its OpenMP library by now, so there is only one team of threads.
        opened = ctypes.CDLL(found.origin)
        for name, letters in _ARGUMENTS.items():
            function = getattr(opened, name)
            function.argtypes, function.restype = [_TYPES[x] for x in letters], _TYPES["i"]
    except (OSError, AttributeError) as error:
        log.warning("cannot load the native kernels (%s); install lmkit again", error)
        return None
    return opened


def usable_builds() -> list[str]:
    if not (portable := _opened(BUILDS[0])):
        return []
    return [build for build in BUILDS[: portable.extensions() + 1] if _opened(build)]


@functools.cache
def chosen_build() -> str:
    choices = ["torch", *usable_builds()]
    if (wanted := os.environ.get("LMKIT_KERNELS") or choices[-1]) not in choices:
        raise LmkitError(f"LMKIT_KERNELS is {wanted}; this machine has {', '.join(choices)}")
    if not (usable_builds() or os.environ.get("LMKIT_KERNELS")):
        log.info("lmkit was installed without a C++ compiler, so it is slower on a CPU")
    return wanted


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
