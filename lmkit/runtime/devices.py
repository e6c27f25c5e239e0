"""Where a model runs, in which precision, and what suits each kind of device."""

import functools
import gc
import math
import os
import sys
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lmkit.errors import LmkitError
from lmkit.options import option
from lmkit.progress import log
from lmkit.runtime import processor
from lmkit.runtime.memory import huge_pages, keep_freed_memory, peak_resident_bytes

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class DeviceOptions:
    """Device"""

    device: str | None = option(None, "cpu, cuda, cuda:N or mps. Default: cuda if there is one.")
    precision: Literal["fp32", "bf16", "fp16"] | None = option(
        None,
        "Arithmetic; a CPU that lacks it uses fp32. Default: bf16 on a GPU that has it, else fp32.",
    )


@dataclass(frozen=True)
class InferenceDeviceOptions(DeviceOptions):
    """Device"""

    precision: Literal["fp32", "bf16", "fp16", "int8"] | None = option(  # type: ignore[assignment]
        None, "Arithmetic; int8 is for a CPU. Default: bf16 on a GPU that has it, else fp32."
    )


@dataclass(frozen=True)
class DeviceTraits:
    """The sizes and choices that suit one kind of device. The defaults are for CUDA."""

    tokens_per_pass: int = 16384
    """Enough to keep the device busy in inference. More would only fall out of its caches."""
    tokens_per_micro_batch: int = sys.maxsize
    characters_per_window: int = 1 << 21
    """Long inputs come in smaller windows, so that their results do not keep the user waiting."""
    max_beams: int = 2048
    cache_share: float = 0.4
    """Of the device's memory, for a search's keys and values."""
    cached_tokens: int = sys.maxsize
    """More would make a search no faster."""
    steps_between_syncs: int = 8
    """The host waits for the device once in so many steps of a search."""
    uses_cuda_graphs: bool = True
    logits_per_chunk: int = 1 << 27
    vocabulary_multiple: int = 64
    """The fastest matmuls need rows of logits that are a multiple of this long."""
    index_share: float = 0.25
    """A search index stays on the device if it takes no more than this share of its memory."""
    padding_per_group: int = 8192
    """Padding beyond this would cost more than another call of attention's kernel."""
    longest_padded: int = sys.maxsize
    """A longer sequence costs more to copy into a rectangle than a call of its own does."""
    stores_attention_weights: bool = False
    uses_host_memory: bool = False
    may_have_flash: bool = True
    peak_matmul_size: int = 8192
    """Matrices of this size show the device's best rate in a moment. 0: it is not measured."""
    work_that_repays_compiling: float = 2e17
    """Operations: some ten minutes of an H100, against a minute or so in the compiler."""
    loader_processes: int = 1
    backend: str = "nccl"
    widest_float: torch.dtype = torch.float64


_TRAITS = {
    "mps": DeviceTraits(
        uses_host_memory=True,
        uses_cuda_graphs=False,
        may_have_flash=False,
        peak_matmul_size=0,
        work_that_repays_compiling=math.inf,
        loader_processes=0,
        backend="gloo",
        widest_float=torch.float32,
    ),
    "cpu": DeviceTraits(
        tokens_per_pass=2000,
        tokens_per_micro_batch=4096,
        characters_per_window=1 << 17,
        max_beams=640,
        cache_share=0.1,
        cached_tokens=1 << 14,
        steps_between_syncs=1,
        uses_cuda_graphs=False,
        logits_per_chunk=1 << 22,
        vocabulary_multiple=1,
        index_share=0,
        padding_per_group=160,
        longest_padded=256,
        stores_attention_weights=True,
        uses_host_memory=True,
        may_have_flash=False,
        peak_matmul_size=0,
        work_that_repays_compiling=math.inf,
        loader_processes=0,
        backend="gloo",
    ),
    "cuda": DeviceTraits(),
}


def traits_of(device: torch.device) -> DeviceTraits:
    return _TRAITS[device.type]


@dataclass(frozen=True)
class Placement:
    """A device, and the precision that a model computes in there."""

    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        """What torch computes in. A precision of lmkit's own kernels stays inside linear layers."""
        return torch.float32 if self.is_native_bf16 else _DTYPES.get(self.precision, torch.float32)

    @property
    def is_native_bf16(self) -> bool:
        return self.precision == "bf16" and self.is_host and processor.has_native_bf16()

    @property
    def is_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def traits(self) -> DeviceTraits:
        return traits_of(self.device)

    def autocast(self, for_cuda_graphs: bool = False) -> AbstractContextManager[Any]:
        """Matmuls are in the chosen precision. The states between them, and norms, stay fp32."""
        if self.dtype == torch.float32:
            return in_fp32(self.device)
        # A graph outlives the narrow copies of weights that autocast keeps.
        keeps = not (for_cuda_graphs and self.traits.uses_cuda_graphs)
        return torch.autocast(self.device.type, self.dtype, cache_enabled=keeps)

    def selected(self) -> AbstractContextManager[Any]:
        """Each thread has its own current GPU, which graphs and Triton's kernels go to."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def select_in_thread(self) -> None:
        """For a new thread, which would otherwise open a context on the first GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        """Waits for the work that is queued on the device."""
        torch.zeros((), device=self.device).item()

    def seed(self, seed: int) -> None:
        # torch.manual_seed also queues a call, with a traceback, for each absent accelerator.
        (torch.default_generator if self.is_host else torch).manual_seed(seed)

    def memory(self) -> int:
        """The device's total memory in bytes. Free memory would make runs unrepeatable."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def hardware(self) -> str:
        """For a run's record. On a CPU, the kernels and the threads decide how sums are rounded."""
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, CUDA {torch.version.cuda}"
        threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        own = f"{processor.chosen_build() or 'torch'} kernels, {threads}"
        return f"{processor.name()}, {own if self.is_host else self.device}"

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"


def host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 8 << 30
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total


def note_idle_cards(options: DeviceOptions, command: str) -> None:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count > 1 and options.device in (None, "cuda") and "WORLD_SIZE" not in os.environ:
        remedy = f"torchrun --nproc-per-node {count} -m lmkit_cli {command} ..."
        log.warning("using 1 of %d GPUs; to use all, run `%s`", count, remedy)


def devices_for_trials(device: str | None) -> list[str | None]:
    """All the GPUs, or those that --device lists. Under torchrun, the workers share each trial."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return [device]
    if device in (None, "cuda") and (count := torch.cuda.device_count()) > 1:
        return [f"cuda:{number}" for number in range(count)]
    return [*map(str.strip, device.split(","))] if device else [None]


def free_unused_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if hasattr(os, "register_at_fork"):
    # A forked process lacks its parent's OpenMP threads, and would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def place(options: DeviceOptions) -> Placement:
    device = _device(options.device)
    if device.type == "cpu":
        keep_freed_memory()
        with huge_pages():
            torch.empty(1)
    elif device.type == "cuda":
        # cuDNN's attention is compiled for each new shape, and no two batches share one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision: str = options.precision or ("bf16" if has_bf16 else "fp32")
    if precision == "int8" and device.type != "cpu":
        raise LmkitError(f"--precision int8 is for --device cpu; on {device}, use bf16 or fp16")
    is_host = device.type == "cpu"
    return Placement(device, processor.cpu_precision(precision) if is_host else precision)


def _device(name: str | None) -> torch.device:
    # torch has no way to exchange tensors between workers on a Mac's GPU.
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(is_alone and torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    # Nothing has been run on a Mac's GPU, so it has to be asked for.
    kind, _, number = (name or ("cuda" if counts["cuda"] else "cpu")).partition(":")
    if kind == "cuda" and counts[kind] and not torch.cuda.is_available():
        raise LmkitError(
            f"this machine has a GPU, but its NVIDIA driver is too old for this torch, which has "
            f"CUDA {torch.version.cuda}, or does not answer. Check it with nvidia-smi, and update "
            "it or install a torch for an older CUDA. To go on without the GPU, pass --device cpu"
        )
    is_pinned = kind == "cuda" and number not in ("", os.environ.get("LOCAL_RANK"))
    if is_pinned and not is_alone and counts[kind] > 1:
        raise LmkitError(f"--device {name} would put all workers on one card; use --device cuda")
    if kind == "cuda" and not number:
        number = os.environ.get("LOCAL_RANK", "0")
    if kind not in present or (number and not (number.isdigit() and int(number) < counts[kind])):
        wanted = f"{kind}:{number}" if number and kind in present else name
        raise LmkitError(f"--device {wanted} is not present; this machine has {', '.join(present)}")
    if kind != "cuda":
        return torch.device(kind)
    torch.cuda.set_device(int(number))
    return torch.device(kind, int(number))


def in_fp32(device: torch.device) -> AbstractContextManager[Any]:
    """For a head, whose few matmuls cost nothing and decide the answer."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def to_host(tensors: list[Tensor]) -> list[np.ndarray]:
    """With one wait for the device. Integers that come with fp32 numbers must be below 2 ** 24."""
    if not tensors or tensors[0].is_cpu:
        return [each.numpy() for each in tensors]
    return _taken_apart(torch.cat([each.flatten() for each in tensors]).cpu(), tensors)


def to_host_later(tensors: list[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Starts `to_host`. The call that it returns waits for this copy, and for no later work."""
    if tensors[0].is_cpu:
        return lambda: to_host(tensors)
    joined = torch.cat([each.flatten() for each in tensors]).to("cpu", non_blocking=True)
    (copied := torch.get_device_module(tensors[0].device).Event()).record()

    def arrived() -> list[np.ndarray]:
        copied.synchronize()
        return _taken_apart(joined, tensors)

    return arrived


def _taken_apart(joined: Tensor, like: list[Tensor]) -> list[np.ndarray]:
    parts = joined.split([each.numel() for each in like])
    return [part.view(x.shape).to(x.dtype).numpy() for part, x in zip(parts, like, strict=True)]


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy to a device without waiting for the work already queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@functools.cache
def constant(make: Callable[..., Tensor], device: torch.device, *settings: Hashable) -> Tensor:
    """Made on the host and sent once, as a step that is replayed can be sent nothing."""
    with torch.inference_mode(False):
        return to_device(make(*settings), device)


def peak_rate(placement: Placement, size: int) -> float:
    """Operations a second in the fastest of a few matmuls of square matrices."""
    # A GPU multiplies equal numbers faster than any real ones, as they take less power.
    matrix, seconds = torch.randn(size, size, device=placement.device, dtype=placement.dtype), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def peak_memory(device: torch.device) -> int:
    """In bytes: the most that this process has held, or on a GPU its tensors."""
    if traits_of(device).uses_host_memory:
        return peak_resident_bytes()
    return torch.get_device_module(device).max_memory_allocated(device)
