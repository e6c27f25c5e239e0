"""Reads torch's pickle files without running anything from them."""

import os
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from lmkit.errors import LmkitError

# What fairseq's checkpoints hold besides tensors. No real class of these names is ever used.
_STUBBED = {
    "argparse": "Namespace",
    "builtins": "dict list int float str bool object",
    "collections": "defaultdict",
    "fairseq.dataclass.configs": "FairseqConfig",
    "fairseq.logging.meters": "AverageMeter TimeMeter StopwatchMeter",
    "fairseq.meters": "AverageMeter TimeMeter StopwatchMeter",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode EnumNode FloatNode IntegerNode StringNode",
    "typing": "Any",
}
# torch's reader knows these itself; that of the old format needs stand-ins for them too.
_BUILT_INTO_TORCH = ("_codecs.encode", "builtins.set", "torch.Size", "torch.device")
_MAGIC = 0x1950A86A20F9469CFC6C
_PYTHON_2_NAMES = {"__builtin__": "builtins", "long": "int", "unicode": "str"}


class _Stub:
    """A stand-in for any class: it takes any arguments, and only keeps its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def unpickle(path: Path) -> Any:
    """Tensors and plain values, through a restricted reader and a fixed list of names."""
    allowed = [f"{module}.{name}" for module in _STUBBED for name in _STUBBED[module].split()]
    try:
        if not zipfile.is_zipfile(path):
            return _unpickle_legacy(path, dict.fromkeys([*allowed, *_BUILT_INTO_TORCH], _Stub))
        with torch.serialization.safe_globals([(_Stub, name) for name in allowed]):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        problem = "holds an object that lmkit does not know"
        if not (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)):
            problem = "is damaged, or is not a torch file"
        raise LmkitError(f"{path} {problem}; lmkit runs no code from a model file") from error


def settings_of(value: Any) -> dict[str, Any]:
    """One level of a dictionary, an argparse namespace or an omegaconf node."""

    def plain(each: Any) -> Any:
        state = each.state if isinstance(each, _Stub) else each
        if isinstance(each, _Stub) and isinstance(state, dict):
            return state.get("_content", state.get("_val", state))
        return state

    found = plain(plain(value))
    return {name: plain(each) for name, each in found.items()} if isinstance(found, dict) else {}


def _view(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return torch.as_strided(storage, shape, strides, offset)


_TENSOR_PARTS = {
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


class _LegacyUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, names: dict[str, Any]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._names, self._bytes_left = names, os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        full = ".".join(_PYTHON_2_NAMES.get(part, part) for part in (module, name))
        if full not in self._names:
            raise pickle.UnpicklingError(f"GLOBAL {full} is not allowed")
        return self._names[full]

    def persistent_load(self, saved: Any) -> Tensor:
        """An empty storage. The tensors are views of it, and see it filled later."""
        _, dtype, key, _, size, part = saved
        if key not in self.storages:
            self._bytes_left -= size * dtype.itemsize
            if self._bytes_left < 0 or part is not None:
                raise ValueError("a storage does not lie whole in the file")
            self.storages[key] = torch.empty(size, dtype=dtype, device="cpu")
        return self.storages[key]


def _unpickle_legacy(path: Path, stubs: dict[str, Any]) -> Any:
    """Reads the format of torch before 1.6, which torch 2.16's restricted reader refuses.

    Many published checkpoints are in it. A file is five pickles: a magic number, a version, the
    machine, the contents, and the storages' keys. Then come the storages.
    No name in the file is ever imported: each is a tensor's part, a stub, or refused.
    """
    with path.open("rb") as file:
        if _LegacyUnpickler(file, {}).load() != _MAGIC:
            raise ValueError("no magic number")
        for _ in ("version", "machine"):
            _LegacyUnpickler(file, {}).load()
        reader = _LegacyUnpickler(file, _TENSOR_PARTS | stubs)
        contents, keys = reader.load(), _LegacyUnpickler(file, {}).load()
        if sorted(keys) != sorted(reader.storages):
            raise ValueError("a storage is missing")
        for storage in map(reader.storages.__getitem__, keys):
            size = int.from_bytes(file.read(8), "little")
            place = storage.view(torch.uint8).numpy().data if size else bytearray()
            if size != len(storage) or file.readinto(place) != storage.nbytes:
                raise ValueError("a storage is cut short")
    return contents
