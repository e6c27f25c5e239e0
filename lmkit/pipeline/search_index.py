"""A corpus' vectors and texts on disk, with what they were made from."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.files import (
    claimed,
    explaining_os_errors,
    is_present,
    read_consistently,
    read_json,
    read_versioned,
    replacing,
    write_json,
)
from lmkit.io.ownership import INDEX_FILES

FORMAT_VERSION = 1
MANIFEST, _VECTORS, _DOCUMENTS, _ENDS = INDEX_FILES
_ENDING_OF_BLANK = b' ""}\n'

Windows = Iterable[tuple[list[dict[str, Any]], np.ndarray]]
"""Some documents at a time, with their vectors."""


class Index:
    """A search index. Its files are mapped, so its size is not limited by memory."""

    def __init__(self, folder: Path) -> None:
        saved = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        try:
            self.made_from = {name: saved.get(name) for name in ("model", "corpus")}
            self.settings = dict(saved.get("settings", {}))
            """The user's options for embedding, for a server to use again."""
            # torch takes no read-only array, and nothing is ever written to this one.
            self.vectors = np.memmap(folder / _VECTORS, "<f4", "c").reshape(saved["shape"])
            self._documents = np.memmap(folder / _DOCUMENTS, np.uint8, "r")
            self._ends = np.memmap(folder / _ENDS, "<u8", "r").reshape(len(self.vectors) + 1)
            if self._ends[-1] != len(self._documents):
                raise ValueError(f"{_DOCUMENTS} has another size")
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise LmkitError(f"the index {folder} is damaged ({error}); remove it") from error

    @cached_property
    def blank_rows(self) -> np.ndarray:
        """Documents with no text. They keep their places, as judgements may go by those."""
        rows = np.arange(len(self.vectors))
        for back, byte in enumerate(reversed(_ENDING_OF_BLANK), 1):
            rows = rows[self._documents[self._ends[rows + 1] - back] == byte]
        return rows

    def document(self, number: int) -> dict[str, Any]:
        return json.loads(self._documents[self._ends[number] : self._ends[number + 1]].tobytes())


def open_index(folder: Path) -> Index | None:
    """It takes no lock and writes nothing, so any number of processes may read one index."""
    if not is_present(folder):
        return None
    return read_consistently(
        folder, lambda place: Index(place) if (place / MANIFEST).exists() else None
    )


def write_index(
    folder: Path, windows: Windows, made_from: dict[str, str], settings: dict[str, Any]
) -> None:
    """It appears whole or not at all."""
    count, width, has_text = 0, 0, False
    with (
        explaining_os_errors(f"write the index {folder}"),
        replacing(folder, INDEX_FILES) as partial,
        (partial / _VECTORS).open("wb") as vectors,
        (partial / _DOCUMENTS).open("wb") as documents,
        (partial / _ENDS).open("wb") as ends,
    ):
        ends.write(bytes(8))
        for records, found in windows:
            lines = [f"{json.dumps(each, ensure_ascii=False)}\n".encode() for each in records]
            ends.write(
                (documents.tell() + np.cumsum(list(map(len, lines)))).astype("<u8").tobytes()
            )
            documents.writelines(lines)
            vectors.write(found.astype("<f4").tobytes())
            count, width = count + len(found), found.shape[1]
            has_text = has_text or any(each["text"] for each in records)
        if not has_text:
            raise LmkitError("the --corpus holds no text")
        shape = {"format_version": FORMAT_VERSION, "shape": [count, width]}
        write_json(partial / MANIFEST, shape | made_from | {"settings": settings})


def keep_settings(folder: Path, settings: dict[str, Any]) -> None:
    """For a change that leaves the vectors as they are, such as a prompt for queries."""
    # An index that cannot be written to can still be searched.
    with suppress(OSError, LmkitError), claimed(folder, "--index"):
        write_json(folder / MANIFEST, read_json(folder / MANIFEST) | {"settings": settings})
