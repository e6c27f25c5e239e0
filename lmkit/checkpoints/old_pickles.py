"""The format of torch before 1.6, in which many published checkpoints are.

torch 2.16's restricted reader refuses it. A file is five pickles: a magic number, a
version, the machine, the contents, and the storages' keys. Then come the storages.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_PYTHON_2_NAMES = {"__builtin__": "builtins", "long": "int", "unicode": "str"}


def _view(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return torch.as_strided(storage, shape, strides, offset)


_KNOWN = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, names: Mapping[str, Any]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._names, self._bytes_left = names, os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        full = ".".join(_PYTHON_2_NAMES.get(part, part) for part in (module, name))
        if full not in self._names:
            raise pickle.UnpicklingError(f"GLOBAL {full} is not allowed")
        return self._names[full]

    def persistent_load(self, saved: Any) -> Tensor:
        """Empty for now; the tensors are views, and see it filled."""
        _, dtype, key, _, size, part = saved
        if key not in self.storages:
            self._bytes_left -= size * dtype.itemsize
            if self._bytes_left < 0 or part is not None:
                raise ValueError("a storage does not lie whole in the file")
            self.storages[key] = torch.empty(size, dtype=dtype, device="cpu")
        return self.storages[key]


def unpickle_old(path: Path, stand_ins: Mapping[str, Any]) -> Any:
    """No name in the file is ever imported: each is a tensor's part, a stand-in, or refused."""
    with path.open("rb") as file:
        if _Reader(file, {}).load() != _MAGIC:
            raise ValueError("no magic number")
        for _ in ("version", "machine"):
            _Reader(file, {}).load()
        reader = _Reader(file, _KNOWN | dict(stand_ins))
        contents, keys = reader.load(), _Reader(file, {}).load()
        if sorted(keys) != sorted(reader.storages):
            raise ValueError("a storage is missing")
        for storage in map(reader.storages.__getitem__, keys):
            size = int.from_bytes(file.read(8), "little")
            place = storage.view(torch.uint8).numpy().data if size else bytearray()
            if size != len(storage) or file.readinto(place) != storage.nbytes:
                raise ValueError("a storage is cut short")
    return contents
