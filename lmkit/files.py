"""Writing folders whole or not at all, and reading the JSON files inside them."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def current_copy(folder: Path) -> Path:
    """Where a folder's content is, even if a replacement was killed between its two renames."""
    previous = _beside(folder, "previous")
    return previous if previous.is_dir() and not folder.exists() else folder


def recover(folder: Path) -> None:
    """Clear away what a killed `replacing(folder)` left behind."""
    if current_copy(folder) != folder:
        current_copy(folder).rename(folder)
    for role in ("partial", "previous"):
        shutil.rmtree(_beside(folder, role), ignore_errors=True)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once it is fully on disk."""
    folder = folder.resolve()
    recover(folder)
    partial = _beside(folder, "partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if folder.exists():
            folder.rename(_beside(folder, "previous"))
        partial.rename(folder)
    finally:
        recover(folder)


def require_vacant(folder: Path, flag: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LmkitError(f"{folder} already exists; remove it or choose another {flag}")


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
    """A JSON file of lmkit's own, refused if a later release wrote it."""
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
    partial = _beside(path, "partial")
    partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)


@contextmanager
def explaining_os_errors(action: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LmkitError(f"cannot {action}: {error.strerror or error}{advice}") from error
