"""The memory allocator, garbage collection, and running out of memory."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from lmkit.runtime.environment import environment

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 << 20
_KEPT_WHEN_FREE = 1 << 30


def huge_pages() -> AbstractContextManager[None]:
    """torch reads this setting as it makes its first tensor."""
    is_possible = Path("/sys/kernel/mm/transparent_hugepage").exists()
    return environment(
        THP_MEM_ALLOC_ENABLE=os.environ.get("THP_MEM_ALLOC_ENABLE", int(is_possible))
    )


def keep_freed_memory() -> None:
    """By default glibc gives activations back to the system, only to fault them in again.

    In a virtual machine that can take half of an update's time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_WHEN_FREE)


@contextmanager
def gc_threshold(objects: int = 50_000) -> Iterator[None]:
    """Collects garbage seldom. Many small lists would set off visits to all of torch's objects."""
    before = gc.get_threshold()
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For imports. Their objects join the oldest generation at once, which spares two visits."""
    with gc_threshold(0):
        yield
        gc.freeze()
        gc.unfreeze()


def peak_resident_bytes() -> int:
    """Linux's `getrusage` would count the memory of the process that started this one."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a RuntimeError, whose text depends on the device."""
    signs = ("can't allocate memory", "out of memory", "bad_alloc")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, MemoryError)
