"""The one way in which commands write their results.

A file is locked against a second writer. It appears only when it is whole, unless the work can be
resumed: then it grows in place, and a bookmark says how much of it is done.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.files import claimed, explaining_os_errors, replacing_file
from lmkit.io.ownership import require_replaceable
from lmkit.io.readers.lines import COMPRESSED, TABLE_SUFFIXES
from lmkit.io.writers.bookmark import Bookmark
from lmkit.io.writers.options import StreamOptions
from lmkit.options import Flags
from lmkit.progress import log, spelled_out

_SUFFIXES: dict[str, tuple[str, ...]] = {
    "jsonl": (".jsonl", ".ndjson"),
    "squad": (".json",),
    "glue": (".tsv",),
    "csv": (".csv",),
    "npy": (".npy",),
}
_TELLING = {*TABLE_SUFFIXES, *COMPRESSED, ".xlsx", ".xls", ".npy"}


def with_format_of_output(flags: Flags, form: str) -> Flags:
    """With no --format, an --output that has this format's suffix asks for it."""
    is_named = Path(flags.get("output") or "").suffix.lower() in _SUFFIXES[form]
    return {"format": form, **flags} if is_named else flags


def names_a_folder(output: str) -> bool:
    return output.endswith("/") or Path(output).is_dir()


class ResultFile(ExitStack):
    """A command's --output. Enter it before any work, so that a refusal comes at once."""

    def __init__(
        self, options: StreamOptions, form: str, inputs: list[Path], resumable: bool = False
    ) -> None:
        """`inputs` are all the files that the command reads, and its models' folders."""
        super().__init__()
        self._name, self._path = options.output, Path(options.output)
        self._options, self._form, self._inputs = options, form, inputs
        self._is_file = self._name != "-" and (self._path.is_file() or not self._path.exists())
        self._in_place = resumable or not self._is_file
        self.bookmark = Bookmark(self._path if self._is_file and resumable else None)

    def __enter__(self) -> Self:
        path = self._path
        if self._name != "-" and (names_a_folder(self._name) or not path.parent.is_dir()):
            raise LmkitError(f"--output {path} must be a file in a folder that exists")
        if self._name == "-":
            self._require_replaceable()
        if not self._is_file:
            return self
        with ExitStack() as stack:
            stack.enter_context(claimed(path, "--output"))
            self.bookmark.resumes = not self._options.overwrite and self.bookmark.exists()
            self._require_replaceable()
            self.push(stack.pop_all())
        if path.suffix.lower() in _TELLING.difference(_SUFFIXES.get(self._form, ())):
            log.warning("%s gets --format %s, and not what its name suggests", path, self._form)
        return self

    def _require_replaceable(self) -> None:
        is_allowed = self._options.overwrite or self.bookmark.resumes
        remedy = "pass --overwrite to replace it"
        require_replaceable(self._path, "--output", is_allowed, remedy, self._inputs)

    @cached_property
    def _target(self) -> TextIO:
        """The open output. Nothing is touched before the first results."""
        if self._name == "-":
            return sys.stdout
        if self._is_file and self._in_place and not self.bookmark.resumes:
            self._require_replaceable()
            # A new file, as a pipe may still be reading the old one into this command.
            with replacing_file(self._path) as empty:
                empty.write_bytes(b"")
        path = self._path if self._in_place else self.enter_context(replacing_file(self._path))
        mode: Any = "a" if self.bookmark.resumes else "w"
        file = path.open(mode, encoding="utf-8", newline="\n")
        self.callback(_close, file)
        return file

    def write(self, lines: Iterable[str]) -> None:
        text = "".join(line + "\n" for line in lines)
        with explaining_os_errors(f"write --output {self._name}"):
            self._target.write(spelled_out(text) if self._target.isatty() else text)
            self._target.flush()
        self.bookmark.note_written(text)

    def write_array(self, windows: Iterable[np.ndarray]) -> None:
        """Write a .npy file. Its header is rewritten as rows come, for which NumPy leaves room."""
        rows = 0
        for vectors in windows:
            rows += len(vectors)
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, vectors.shape[1])}
            with explaining_os_errors(f"write --output {self._name}"):
                (file := self._target.buffer).seek(0)
                np.lib.format.write_array_header_1_0(file, header)
                file.seek(0, os.SEEK_END)
                file.write(vectors.astype("<f4").tobytes())
        if not rows:
            np.save(self._target.buffer, np.zeros((0, 0), "<f4"))

    def finish(self) -> None:
        self.write([])
        if not self._in_place:  # Another program may have taken the name meanwhile.
            self._require_replaceable()
        self.bookmark.remove()


def _close(file: TextIO) -> None:
    """Close quietly: all has been flushed, or the failure to has been reported."""
    with suppress(OSError):
        file.close()
