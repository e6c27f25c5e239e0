"""Writes each document's output as a file of a new folder."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from lmkit.errors import LmkitError
from lmkit.io.files import claiming_new_folder, explaining_os_errors, replacing
from lmkit.io.writers.output import ResultFile


class ResultFolder(ResultFile):
    """Takes lines of JSON, each with a `text` and its file's `id`. It appears once it is whole."""

    def __enter__(self) -> Self:
        self.enter_context(claiming_new_folder(self._path, "--output"))
        return self

    def write(self, lines: Iterable[str]) -> None:
        with explaining_os_errors(f"write --output {self._name}"):
            for record in map(json.loads, lines):
                if "id" not in record:
                    raise LmkitError("--output can be a folder only if --input has only documents")
                (path := self._partial / record["id"]).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(record["text"].removesuffix("\n") + "\n", "utf-8")

    @cached_property
    def _partial(self) -> Path:
        return self.enter_context(replacing(self._path))

    def finish(self) -> None:
        """Leaving the context puts the folder in its place."""
