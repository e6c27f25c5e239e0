"""Reads torch's pickle files without running anything from them."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from lmkit.checkpoints.old_pickles import unpickle_old
from lmkit.errors import LmkitError

# What fairseq's checkpoints hold besides tensors. No real class of these names is ever used.
_STOOD_IN_FOR = {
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


class _Inert:
    """Takes any arguments, and only keeps its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def unpickle(path: Path) -> Any:
    """Tensors and plain values, through a restricted reader and a fixed list of names."""
    allowed = [
        f"{module}.{name}" for module in _STOOD_IN_FOR for name in _STOOD_IN_FOR[module].split()
    ]
    try:
        if not zipfile.is_zipfile(path):
            return unpickle_old(path, dict.fromkeys([*allowed, *_BUILT_INTO_TORCH], _Inert))
        with torch.serialization.safe_globals([(_Inert, name) for name in allowed]):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        problem = "holds an object that lmkit does not know"
        if not (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)):
            problem = "is damaged, or is not a torch file"
        raise LmkitError(f"{path} {problem}; lmkit runs no code from a model file") from error


def settings_of(value: Any) -> dict[str, Any]:
    """One level of a dictionary, an argparse namespace or an omegaconf node."""

    def plain(each: Any) -> Any:
        state = each.state if isinstance(each, _Inert) else each
        if isinstance(each, _Inert) and isinstance(state, dict):
            return state.get("_content", state.get("_val", state))
        return state

    found = plain(plain(value))
    return {name: plain(each) for name, each in found.items()} if isinstance(found, dict) else {}
