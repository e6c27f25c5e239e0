"""The one rule for destroying a path: lmkit replaces only what it wrote, and never an input."""

import os
import shutil
import stat
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

from lmkit.errors import LmkitError

STANDARD_STREAM = Path("-")

Names = tuple[str, ...]
"""What lmkit writes into one kind of folder, with wildcards. Anything else there is the user's."""

_TOKENIZER = tuple(
    f"{side}tokenizer{part}.json" for side in ("", "source_") for part in ("", "_config")
)
_COLUMNS = tuple(f"{x}.*.{kind}" for x in ("train", "valid", "test") for kind in ("bin", "idx"))
DATA_FILES = ("manifest.json", "derived", *_COLUMNS, *_TOKENIZER)
PIECES = ("[0-9a-f]" * 12 + "*",)
"""What is named by a digest, in the folder where `preprocess` works."""
INDEX_FILES = ("lmkit_index.json", "vectors.f32", "documents.jsonl", "ends.u64", "passages.u64")
CHECKPOINT_FILES = (
    *("config.json", "model.safetensors", "adapter.safetensors", *_TOKENIZER),
    *("training.json", "validation.json", "optimizer.safetensors", "optimizer"),
)
_READ_FROM_FOLDERS = (
    *(*DATA_FILES, *INDEX_FILES, *CHECKPOINT_FILES, "run.json", "metrics.jsonl"),
    *("sweep.json", "*config.toml"),
    *("*.safetensors", "*.bin", "*.idx", "*.pt", "*.model", "*.spm", "*.index.json"),
    *("*config*.json", "*tokens*.json", "modules.json", "encoder.json"),
    *("vocab.*", "merges.txt", "dict*.txt"),
)
"""The parts of a model, a run, a data folder or an index, whichever tool made it."""


def is_among(path: Path, names: Names) -> bool:
    return any(fnmatchcase(path.name, name) for name in names)


def require_replaceable(
    path: Path, flag: str, is_allowed: bool, remedy: str = "", inputs: Iterable[Path] = ()
) -> None:
    """Refuse to write over `path`, unless nothing would be lost.

    It `is_allowed` if lmkit knows the file for its own, or if the user has asked for it to go.
    Even then it may not be one of the `inputs`, or a part of a folder among them.
    """
    is_stream = path == STANDARD_STREAM
    if not (status := _status(path, sys.stdout)):
        return
    shown = "standard output" if is_stream else f"{flag} {path}"
    for each in inputs:
        if each.is_dir():
            places = (*path.parent.resolve().joinpath(path.name).parents, *path.resolve().parents)
            if is_among(path, _READ_FROM_FOLDERS) and each.resolve() in places:
                raise LmkitError(f"{shown} is a part of {each}, which this command reads")
        elif (theirs := _status(each, sys.stdin)) and os.path.samestat(status, theirs):
            raise LmkitError(f"{shown} is also the input")
    if not (is_stream or is_allowed or _is_empty(path)):
        raise LmkitError(f"{path} already exists; {remedy or f'move it, or choose another {flag}'}")


def remove_own(folder: Path, own: Names) -> None:
    """Delete lmkit's files from a folder, and the folder too if that leaves it empty."""
    if not folder.is_dir():
        return
    for path in list(folder.iterdir()):
        if is_among(path, own):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    if _is_empty(folder):
        folder.rmdir()


def _is_empty(path: Path) -> bool:
    return not any(path.iterdir()) if path.is_dir() else not path.stat().st_size


def _status(path: Path, stream: IO[Any]) -> os.stat_result | None:
    """The `stat` of a path, or for `-` that of the file which the shell has tied to `stream`."""
    try:
        if path != STANDARD_STREAM:
            return path.stat()
        status = os.fstat(stream.fileno())
    except (OSError, ValueError, AttributeError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None
