"""An output file that an interrupted command can go on with."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.files import read_versioned, write_json
from lmkit.progress import log

FORMAT_VERSION = 1


class Bookmark:
    """A hidden file beside the output says how far that is whole. It goes when the work ends."""

    def __init__(self, output: str, afresh: bool) -> None:
        self._output = Path(output)
        self._path = self._output.parent / f".{self._output.name}.progress"
        self._kept = output != "-" and (self._output.is_file() or not self._output.exists())
        self.resumes = self._kept and not afresh and self._output.exists() and self._path.exists()
        self._inputs = hashlib.sha256()
        self._settings = ""
        self.done = 0
        self.tallies = Counter[str]()
        """Whatever the command counts over all its inputs."""

    def remaining(self, inputs: Iterable[Any], settings: str) -> Iterator[Any]:
        """The inputs that have no output yet. `settings` name all else that decides an output."""
        self._settings, rest = settings, iter(inputs)
        if not self.resumes:
            return rest
        saved = read_versioned(self._path, FORMAT_VERSION)
        self._read(islice(rest, saved["inputs"]))
        problems = {
            "with another model or other options": saved["settings"] != settings,
            "with other input": saved["digest"] != self._inputs.hexdigest(),
            "and has been cut since": self._output.stat().st_size < saved["bytes"],
        }
        if problem := next((text for text, applies in problems.items() if applies), None):
            raise LmkitError(f"{self._output} was begun {problem}; pass --overwrite to start again")
        os.truncate(self._output, saved["bytes"])
        self.tallies.update(saved["tallies"])
        log.info("continuing %s after %s inputs", self._output, f"{self.done:,}")
        return rest

    def _read(self, inputs: Iterable[Any]) -> None:
        for each in inputs:
            self._inputs.update(repr(each).encode())
            self.done += 1

    def advance(self, inputs: list[Any]) -> None:
        """Call it once these inputs' outputs are written."""
        self._read(inputs)
        if self._kept:
            place = {"inputs": self.done, "bytes": self._output.stat().st_size}
            state = {"settings": self._settings, "digest": self._inputs.hexdigest()}
            saved = {"format_version": FORMAT_VERSION, **place, **state, "tallies": self.tallies}
            try:
                write_json(self._path, saved)
            except OSError as error:
                log.warning("an interruption would lose the place, as %s", error)
                self._kept = False

    def finish(self) -> None:
        if self._kept:
            self._path.unlink(missing_ok=True)
