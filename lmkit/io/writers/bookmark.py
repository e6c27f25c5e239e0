"""The record of progress from which an interrupted command resumes its output."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.files import read_versioned, write_json
from lmkit.progress import log

FORMAT_VERSION = 1


class Bookmark:
    """A hidden file beside an output, which says how much is whole. It goes when the work ends."""

    def __init__(self, output: Path | None) -> None:
        """With no output to keep a place in, it only counts."""
        self._output = output or Path()
        self._path = output and output.with_name(f".{output.name}.progress")
        self._inputs, self._written, self._size = hashlib.sha256(), hashlib.sha256(), 0
        self._settings = ""
        self.resumes, self.done = False, 0
        self.tallies = Counter[str]()
        """Whatever the command counts over all its inputs."""

    def exists(self) -> bool:
        return bool(self._path and self._path.exists() and self._output.exists())

    def remaining(self, inputs: Iterable[Any], settings: Iterator[str]) -> Iterator[Any]:
        """The inputs that have no output yet.

        `settings` name all else that decides an output: the form to write, and then any other that
        may have been written. Each takes a digest of the model, so they are made on demand.
        """
        self._settings, rest = next(settings) if self._path else "", iter(inputs)
        if not (self._path and self.resumes):
            return rest
        saved = read_versioned(self._path, FORMAT_VERSION)
        try:
            self._read(islice(rest, saved["inputs"]))
            is_alike = saved["settings"] in chain([self._settings], settings)
            problems = {
                "was begun with another model or other options": not is_alike,
                "was begun with other input": saved["digest"] != self._inputs.hexdigest(),
                "is not the file that was begun, or has been changed": not self._is_ours(saved),
            }
            self.tallies.update(saved["tallies"])
        except (KeyError, TypeError, ValueError):
            problems = {f"has a damaged {self._path.name}": True}
        if problem := next((text for text, applies in problems.items() if applies), None):
            raise LmkitError(f"{self._output} {problem}; pass --overwrite to start again")
        if unfinished := self._output.stat().st_size - self._size:
            log.warning("the last %d bytes of %s are unfinished, and go", unfinished, self._output)
        os.truncate(self._output, self._size)
        log.info("continuing %s after %s inputs", self._output, f"{self.done:,}")
        return rest

    def _is_ours(self, saved: dict[str, Any]) -> bool:
        lines = 0
        with self._output.open("rb") as file:
            while line := file.readline(saved["bytes"] - self._size):
                self._written.update(line)
                self._size += len(line)
                lines += line.endswith(b"\n")
        if "written" in saved:
            return saved["written"] == self._written.hexdigest()
        # With no digest, the counts tell. Only fairseq's format has several lines for an input.
        enough = lines == self.done or (lines > self.done and "'fairseq'," in self._settings[-40:])
        return enough and self._size == saved["bytes"]

    def _read(self, inputs: Iterable[Any]) -> None:
        for each in inputs:
            self._inputs.update(repr(each).encode())
            self.done += 1

    def note_written(self, text: str) -> None:
        self._written.update(data := text.encode())
        self._size += len(data)

    def advance(self, inputs: list[Any]) -> None:
        """Record these inputs as done. Call it once their outputs are written."""
        self._read(inputs)
        if not self._path:
            return
        place = {"inputs": self.done, "bytes": self._size, "tallies": self.tallies}
        digests = {"digest": self._inputs.hexdigest(), "written": self._written.hexdigest()}
        saved = {"format_version": FORMAT_VERSION, "settings": self._settings, **place, **digests}
        try:
            write_json(self._path, saved)
        except OSError as error:
            log.warning("an interruption would lose the place, as %s", error)
            self._path = None

    def remove(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
