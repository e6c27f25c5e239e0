"""Arrays that follow from a split's columns, such as where its chunks start.

For a large split, one process works each out, once, and all workers then map the file.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np

from lmkit.data.store import Columns, StoredColumns
from lmkit.io.files import explaining_os_errors, writing_durably
from lmkit.progress import log

LARGE_BYTES = 1 << 28


def derived(columns: Columns, name: str, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """An array that is cached on disk for a large split. `blocks` gives its 64-bit integers."""
    if not (isinstance(columns, StoredColumns) and columns.stored_bytes > LARGE_BYTES):
        return np.concatenate(list(blocks()))
    path = columns.folder / "derived" / f"{columns.digest}.{name}.i64"
    nearest = path.parent if path.parent.exists() else columns.folder
    if not path.exists() and not os.access(nearest, os.W_OK):
        path = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "lmkit", path.name).expanduser()
    if not path.exists():
        with explaining_os_errors(f"write {path}"):
            _write_once(path, blocks)
    return np.memmap(path, "<i8", "r").view(np.ndarray)


def _write_once(path: Path, blocks: Callable[[], Iterable[np.ndarray]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            log.info("making %s, which later runs will use too", path)
            with writing_durably(path) as file:
                file.writelines(block.astype("<i8").tobytes() for block in blocks())
