"""What this machine's processor can do, and which build of the CPU kernels suits it.

Choices go by the kind of processor and never by a timing, so that a resumed run rounds as before.
"""

import functools
import os
from importlib.util import find_spec
from itertools import takewhile

import torch

from lmkit.errors import LmkitError
from lmkit.progress import log

BUILDS = {
    "portable": (),
    "avx2": ("avx2", "fma3", "f16c"),
    "avx512": ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"),
    "vnni": ("avx512_vnni",),
    "bf16": ("avx512_bf16",),
}
"""setup.py makes these. Each needs its own features, and those of the builds before it."""
_FAST_IN_TORCH = {"bf16": ("amx_bf16", "bf16"), "fp16": ("amx_fp16", "fp16_arith")}
"""Intel's and Arm's units for a precision. Without one, torch is faster in fp32."""


def has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def name() -> str:
    return torch.cpu.get_capabilities().get("cpu_name", "an unknown processor")


@functools.cache
def is_amd() -> bool:
    return "AMD" in name()


def file_of(build: str) -> str | None:
    """None if it was not built."""
    found = find_spec(f"lmkit.kernels.cpu._{build}")
    return found.origin if found else None


def usable_builds() -> list[str]:
    return list(filter(file_of, takewhile(lambda build: all(map(has, BUILDS[build])), BUILDS)))


@functools.cache
def chosen_build() -> str:
    """The best one, unless LMKIT_KERNELS names another. `torch` stands for none."""
    choices = ["torch", *usable_builds()]
    if (wanted := os.environ.get("LMKIT_KERNELS") or choices[-1]) not in choices:
        raise LmkitError(f"LMKIT_KERNELS is {wanted}; this machine has {', '.join(choices)}")
    if not (usable_builds() or os.environ.get("LMKIT_KERNELS")):
        log.info("lmkit was installed without a C++ compiler, so it is slower on a CPU")
    return wanted


def has_native_bf16() -> bool:
    """Intel's processors have the instruction too, but gain from bf16 only through AMX."""
    return chosen_build() == "bf16" and is_amd()


def cpu_precision(asked: str) -> str:
    """The one asked for, unless this processor would be slower in it than in fp32."""
    if asked not in _FAST_IN_TORCH or os.environ.get("LMKIT_KERNELS") == "torch":
        return asked
    if any(map(has, _FAST_IN_TORCH[asked])) or (asked == "bf16" and has_native_bf16()):
        return asked
    _say_that_it_lacks(asked, chosen_build())
    return "fp32"


@functools.cache
def _say_that_it_lacks(precision: str, build: str) -> None:
    """Once, as a command may place several things."""
    problem = f"the {build} kernels have no fast {precision} on this processor"
    log.warning("%s, so lmkit uses fp32, which is faster here", problem)
