"""A work queue that any number of processes share through a folder, and that outlasts a kill.

The work is a list of units, such as files, and a unit is read into pieces. A process takes a piece
by locking its name. The system drops the locks of one that dies, so no one has to hand work out.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from lmkit import progress
from lmkit.data.store import Columns, Ragged
from lmkit.io.files import read_json, write_json, writing_durably
from lmkit.runtime.environment import environment

Encode = Callable[[list[Any]], Columns]
_encode: Encode
"""That of the process which forked this one."""


@dataclass(frozen=True)
class Unit:
    """A part of the input that one process reads from start to end, such as a group of files."""

    name: str
    read: Callable[[dict[str, Any]], Iterator[list[Any]]]
    """Gives the same pieces each time. At its end, it puts its tallies into its argument."""


class Pieces:
    """A folder of tokenised shards, which this process fills along with any others."""

    def __init__(self, folder: Path, encode: Encode, processes: int) -> None:
        self._folder, self._encode, self._processes = folder, encode, processes
        self._pending: deque[tuple[Future[None], filelock.BaseFileLock]] = deque()

    def complete(self, units: list[Unit], on_piece: Callable[[int], None]) -> None:
        """Make every piece: take the units that no one else is reading, then help with the rest."""
        try:
            with _executor(self._encode, self._processes) as self._submit:
                for unit in units:
                    if self._missing(unit) and (lock := self._claim(self._folder / unit.name)):
                        try:
                            self._work_on(unit, on_piece)
                        finally:
                            lock.release()
                self._wait_for_own(0)
                while left := [unit for unit in units if self._missing(unit)]:
                    for unit in left:
                        self._help_with(unit, on_piece)
        except BrokenProcessPool:
            raise OSError(
                "a process that tokenises was killed, perhaps for lack of memory"
            ) from None
        finally:
            while self._pending:
                self._pending.pop()[1].release()

    def summary(self, unit: Unit) -> dict[str, Any]:
        return read_json(self._folder / f"{unit.name}.json")

    def columns(self, unit: Unit) -> Iterator[Columns]:
        for path in self._paths(unit):
            with np.load(path) as arrays:
                names = [name for name in arrays if not name.endswith(".idx")]
                yield {
                    name: Ragged(arrays[name], arrays[f"{name}.idx"])
                    if f"{name}.idx" in arrays
                    else arrays[name]
                    for name in names
                }

    def _paths(self, unit: Unit) -> list[Path]:
        return [self._path(unit, number) for number in range(self.summary(unit)["pieces"])]

    def _path(self, unit: Unit, number: int) -> Path:
        return self._folder / f"{unit.name}-{number}.npz"

    def _is_read(self, unit: Unit) -> bool:
        return (self._folder / f"{unit.name}.json").exists()

    def _missing(self, unit: Unit) -> bool:
        return not (self._is_read(unit) and all(map(Path.exists, self._paths(unit))))

    def _claim(self, path: Path) -> filelock.BaseFileLock | None:
        try:
            return _lock_of(path).acquire(timeout=0).lock
        except filelock.Timeout:
            return None

    def _help_with(self, unit: Unit, on_piece: Callable[[int], None]) -> None:
        for path in self._paths(unit) if self._is_read(unit) else ():
            if not path.exists():
                with _lock_of(path):
                    pass
        if self._missing(unit):
            # Whoever took the unit has said what there is to say about its files.
            with progress.quiet():
                self._work_on(unit, on_piece)
            self._wait_for_own(0)

    def _work_on(self, unit: Unit, on_piece: Callable[[int], None]) -> None:
        summary: dict[str, Any] = {"pieces": 0}
        for records in unit.read(summary):
            path = self._path(unit, summary["pieces"])
            summary["pieces"] += 1
            if not path.exists() and (lock := self._claim(path)):
                self._pending.append((self._submit(records, path), lock))
                self._wait_for_own(self._processes)
                on_piece(len(records))
        with filelock.FileLock(self._folder / "summaries.lock"):
            write_json(self._folder / f"{unit.name}.json", summary)

    def _wait_for_own(self, allowed: int) -> None:
        while len(self._pending) > allowed:
            self._pending[0][0].result()
            self._pending.popleft()[1].release()


def _lock_of(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{path}.lock")


@contextmanager
def _executor(encode: Encode, processes: int) -> Iterator[Callable[..., Future[None]]]:
    """Yield a function that has a piece's records encoded and saved in the background."""
    if processes == 1 or not hasattr(os, "fork"):
        with ThreadPoolExecutor(1) as thread:
            yield lambda records, path: thread.submit(_store, encode, records, path)
        return
    # Forked, since a new interpreter would run the user's script again.
    context = multiprocessing.get_context("fork")
    with environment(TOKENIZERS_PARALLELISM="false"):
        pool = ProcessPoolExecutor(processes, context, _init_worker, (encode,))
        try:
            yield lambda records, path: pool.submit(_store_as_forked, records, path)
        finally:
            pool.shutdown(cancel_futures=True)


def _init_worker(encode: Encode) -> None:
    global _encode
    _encode = encode
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exit when the parent does, or else this process would hold its locks for ever."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _store_as_forked(records: list[Any], path: Path) -> None:
    _store(_encode, records, path)


def _store(encode: Encode, records: list[Any], path: Path) -> None:
    arrays: dict[str, Any] = {}
    for name, column in encode(records).items():
        if isinstance(column, Ragged):
            arrays |= {name: column.values, f"{name}.idx": column.offsets}
        else:
            arrays[name] = column
    with writing_durably(path) as file:
        np.savez(file, **arrays)
