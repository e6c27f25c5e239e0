"""Atomic, locked writing of files and folders, and reading of JSON files."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import filelock

from lmkit.errors import LmkitError
from lmkit.io.ownership import Names, is_among, remove_own, require_replaceable

T = TypeVar("T")

_READING_ATTEMPTS = 200
_LONGEST_NAME = 240
_SECONDS_FOR_A_LOOK = 0.2
"""`is_held` takes a free lock for a moment."""


def hidden_sibling(folder: Path, role: str) -> Path:
    """The hidden sibling `.NAME.ROLE` of a path."""
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return folder.with_name(f".{os.fsdecode(os.fsencode(folder.name)[:_LONGEST_NAME])}.{role}")


def current_copy(folder: Path) -> Path:
    """Where a folder's content is, even if a replacement was killed between its two renames."""
    previous = hidden_sibling(folder, "previous")
    return previous if previous.is_dir() and not folder.exists() else folder


def is_present(folder: Path) -> bool:
    """Whether the folder exists. It looks again, as a replacement may end between two looks."""
    return folder.exists() or hidden_sibling(folder, "previous").exists() or folder.exists()


def read_consistently(folder: Path, read: Callable[[Path], T]) -> T:
    """Open a folder's files with `read`, and again if the folder was replaced meanwhile."""

    def version() -> tuple[Path, int, int] | None:
        with suppress(OSError):
            status = (place := current_copy(folder)).stat()
            return place, status.st_ino, status.st_ctime_ns
        return None

    for _ in range(_READING_ATTEMPTS):
        if before := version():
            try:
                content = read(before[0])
            except LmkitError:
                if version() == before:
                    raise
            else:
                if version() == before:
                    return content
    raise LmkitError(f"{folder} is gone, or is replaced more often than it can be read")


def recover(folder: Path, own: Names) -> None:
    """Finish or undo a `replacing(folder)`, which may have been killed."""
    previous = hidden_sibling(folder, "previous")
    if current_copy(folder) == previous:
        previous.rename(folder)
    remove_own(previous, own)
    if previous.is_dir():
        for path in list(previous.iterdir()):
            require_replaceable(folder / path.name, "folder", False, f"it is also in {previous}")
            path.rename(folder / path.name)
        previous.rmdir()
    shutil.rmtree(hidden_sibling(folder, "partial"), ignore_errors=True)


@contextmanager
def replacing(folder: Path, own: Names = ()) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once it is fully on disk.

    Only the old folder's `own` files go. All else that it held is in the new one afterwards.
    """
    folder = folder.resolve()
    recover(folder, own)
    partial = hidden_sibling(folder, "partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if folder.exists():
            for path in partial.iterdir():
                require_replaceable(folder / path.name, "folder", is_among(path, own))
            shutil.copymode(folder, partial)
            folder.rename(hidden_sibling(folder, "previous"))
        partial.rename(folder)
    finally:
        recover(folder, own)


@contextmanager
def locked(lock: Path, guarded: Path, flag: str) -> Iterator[None]:
    """Hold a lock file, or refuse if another process has it. It is freed if its process dies."""
    require_replaceable(lock, flag, False)
    holder = filelock.FileLock(lock, timeout=_SECONDS_FOR_A_LOOK)
    with explaining_os_errors(f"write to {flag} {guarded}"):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            holder.acquire()
        except filelock.Timeout:
            problem = f"another run is writing to {guarded}"
            raise LmkitError(f"{problem}; wait, or choose another {flag}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        holder.release()


def is_held(lock: Path) -> bool:
    """Whether a live process has this lock. A user who may not try the lock has to assume so."""
    if not lock.is_file() or lock.stat().st_size:
        return False
    try:
        with filelock.FileLock(lock, timeout=0):
            return False
    except OSError:
        return True


def claimed(path: Path, flag: str) -> AbstractContextManager[None]:
    """Lock `path` against a second writer, by whichever name or link that comes."""
    if path.resolve() == Path.cwd():
        # The shell would be left in the folder that was replaced, and show it as empty.
        raise LmkitError(f"{flag} {path} is the current folder; run the command from outside it")
    return locked(hidden_sibling(path.resolve(), "lock"), path, flag)


@contextmanager
def claiming_new_folder(folder: Path, flag: str) -> Iterator[None]:
    with claimed(folder, flag):
        require_new_folder(folder, flag)
        yield


def require_new_folder(folder: Path, flag: str) -> None:
    if folder.is_file():
        raise LmkitError(f"{folder} already exists as a file; choose another {flag}")
    require_replaceable(folder, flag, False, f"choose another {flag}, or empty it first")


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a name whose file takes the place of `path`, with its permissions, once it is whole."""
    path = path.resolve()
    partial = hidden_sibling(path, "partial")
    try:
        yield partial
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_durably(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file that gets the name `path` once it is fully on disk."""
    with replacing_file(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LmkitError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LmkitError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise LmkitError(f"{path} should hold a JSON object")
    return content


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    """Read a JSON file of lmkit's own, and refuse it if a later release wrote it."""
    content = read_json(path)
    version = content.get("format_version")
    if not isinstance(version, int):
        raise LmkitError(f"{path} has no format_version, so lmkit did not write it")
    if version > supported:
        raise LmkitError(
            f"{path} has format version {version}, and this lmkit reads up to {supported}; "
            "upgrade lmkit"
        )
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


@contextmanager
def explaining_os_errors(action: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LmkitError(f"cannot {action}: {error.strerror or error}{advice}") from error
