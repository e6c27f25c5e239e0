"""Reads and writes safetensors files."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from lmkit.errors import LmkitError


@dataclass(eq=False)
class LazyTensors(Mapping[str, Tensor]):
    """A state dict that reads each tensor on demand, so that a model is never held twice."""

    readers: dict[str, Callable[[], Tensor]]

    def __getitem__(self, name: str) -> Tensor:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def open_tensors(*paths: Path) -> LazyTensors:
    """The files' tensors. Each file stays open, so they are one model's even if it is replaced."""
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        with _reading(path):
            opened, file = path.stat(), safetensors.safe_open(path, "pt", backend="pread")
            for name in list(file.keys()):
                readers[name] = partial(_read, file, name, path, opened)
    return LazyTensors(readers)


def _read(file: Any, name: str, path: Path, opened: os.stat_result) -> Tensor:
    with _reading(path):
        tensor = file.get_tensor(name)
    with suppress(OSError):
        if os.path.samestat(now := path.stat(), opened) and now.st_mtime_ns != opened.st_mtime_ns:
            raise LmkitError(f"{path} was written to while it was being read")
    return tensor


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise LmkitError(f"cannot read the weights in {path}: {error}") from error


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # safetensors makes a file that only its owner can read, which locks out a shared project.
    path.touch()
    mode = path.stat().st_mode
    try:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(on_host, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def require_finite(model: nn.Module, origin: str) -> None:
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise LmkitError(f"{origin} is damaged: {name} holds values that are not numbers")
