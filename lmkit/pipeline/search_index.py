"""A corpus' passages on disk, with their vectors, their documents and what they were made from."""

import hashlib
import json
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
from lmkit.runtime.devices import Placement

FORMAT_VERSION = 2
MANIFEST, _VECTORS, _RECORDS, _ENDS, _PASSAGES = INDEX_FILES
_ENDING_OF_BLANK = b' ""}\n'
_TO_THE_END = (1 << 63) - 1


class Passage(NamedTuple):
    """A stretch of a document, which gets a vector of its own."""

    document: int
    record: dict[str, Any]
    """What a hit shows. A file has one for each passage, and the passages of a row share one."""
    start: int
    end: int

    @property
    def text(self) -> str:
        text = self.record["text"]
        return text if len(text) == self.end - self.start else text[self.start : self.end]


class Index:
    """A search index. Its files are mapped, so its size is not limited by memory."""

    def __init__(self, folder: Path) -> None:
        self.folder, saved = folder, read_versioned(folder / MANIFEST, FORMAT_VERSION)
        self._on_devices: dict[torch.device, Tensor] = {}
        try:
            self.made_from = {name: saved.get(name) for name in ("model", "corpus", "long_texts")}
            self.model_name: str | None = saved.get("model_name")
            self.settings = dict(saved.get("settings", {}))
            """The user's options for embedding, for a server to use again."""
            # torch takes no read-only array, and nothing is ever written to this one.
            self.vectors = np.memmap(folder / _VECTORS, "<f4", "c").reshape(saved["shape"])
            self._records = np.memmap(folder / _RECORDS, np.uint8, "r")
            self._ends = np.memmap(folder / _ENDS, "<u8", "r")
            self._passages = _passages_in(folder, saved["format_version"], len(self.vectors))
            """For each vector: its document, its record, its start and its end."""
            if self._ends[-1] != len(self._records) or len(self._ends) != self._passages[-1, 1] + 2:
                raise ValueError(f"{_RECORDS} has another size")
        except (IndexError, KeyError, OSError, TypeError, ValueError) as error:
            raise LmkitError(f"the index {folder} is damaged ({error}); remove it") from error

    def __len__(self) -> int:
        """The number of documents."""
        return int(self.owners[-1]) + 1

    @cached_property
    def owners(self) -> np.ndarray:
        """The document of each vector, in rising order."""
        return np.ascontiguousarray(self._passages[:, 0])

    @cached_property
    def blank_rows(self) -> np.ndarray:
        """Documents with no text. They keep their places, as judgements may go by those."""
        rows = np.arange(len(self.vectors))
        for back, byte in enumerate(reversed(_ENDING_OF_BLANK), 1):
            rows = rows[self._records[self._ends[self._passages[rows, 1] + 1] - back] == byte]
        return rows

    def vectors_for(self, placement: Placement) -> np.ndarray | Tensor:
        """The vectors stay on a GPU that has room, and are else sent a block at a time."""
        if self.vectors.nbytes > placement.traits.index_share * placement.memory():
            return self.vectors
        if (device := placement.device) not in self._on_devices:
            self._on_devices[device] = torch.from_numpy(self.vectors).to(device)
        return self._on_devices[device]

    def passage(self, row: int) -> Passage:
        document, number, start, end = self._passages[row].tolist()
        record = self._record(number)
        return Passage(document, record, start, len(record["text"]) if end == _TO_THE_END else end)

    def rows_of(self, texts: list[str]) -> np.ndarray:
        """For each text, a row whose passage is that very text, or else -1."""
        (known, rows), wanted = self._by_digest, _digests(texts)
        places = known.searchsorted(wanted).clip(max=len(known) - 1)
        return np.where(known[places] == wanted, rows[places], -1)

    @cached_property
    def _by_digest(self) -> tuple[np.ndarray, np.ndarray]:
        digests = _digests(self.passage(row).text for row in range(len(self.vectors)))
        return digests[order := digests.argsort()], order

    def _record(self, number: int) -> dict[str, Any]:
        """The passages of a long row come one after another, so the latest is kept."""
        if (latest := self._latest)[0] != number:
            line = self._records[self._ends[number] : self._ends[number + 1]].tobytes()
            latest = self._latest = number, json.loads(line)
        return latest[1]

    _latest: tuple[int, dict[str, Any]] = (-1, {})


def _passages_in(folder: Path, version: int, count: int) -> np.ndarray:
    if version > 1:
        return np.memmap(folder / _PASSAGES, "<i8", "r").reshape(count, 4)
    # Each document was one passage.
    return np.arange(count)[:, None] * [1, 1, 0, 0] + [0, 0, 0, _TO_THE_END]


def _digests(texts: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "S16")


def open_index(folder: Path) -> Index | None:
    """It takes no lock and writes nothing, so any number of processes may read one index."""
    if not is_present(folder):
        return None
    return read_consistently(
        folder, lambda place: Index(place) if (place / MANIFEST).exists() else None
    )


def write_index(
    folder: Path,
    batches: Iterable[tuple[list[Passage], np.ndarray]],
    made_from: dict[str, str],
    settings: dict[str, Any],
) -> None:
    """It appears whole or not at all. Each batch has some passages, with their vectors."""
    count, width, has_text = 0, 0, False
    with (
        explaining_os_errors(f"write the index {folder}"),
        replacing(folder, INDEX_FILES) as partial,
        (partial / _VECTORS).open("wb") as vectors,
        (partial / _RECORDS).open("wb") as records,
        (partial / _ENDS).open("wb") as ends,
        (partial / _PASSAGES).open("wb") as places,
    ):
        ends.write(bytes(8))
        latest, number = None, -1
        for passages, found in batches:
            for document, record, start, end in passages:
                if record is not latest:
                    latest, number = record, number + 1
                    records.write(f"{json.dumps(record, ensure_ascii=False)}\n".encode())
                    ends.write(struct.pack("<q", records.tell()))
                places.write(struct.pack("<4q", document, number, start, end))
                has_text = has_text or end > start
            vectors.write(found.astype("<f4").tobytes())
            count, width = count + len(found), found.shape[1]
        if not has_text:
            raise LmkitError("the --corpus holds no text")
        shape = {"format_version": FORMAT_VERSION, "shape": [count, width]}
        write_json(partial / MANIFEST, shape | made_from | {"settings": settings})


def keep_settings(folder: Path, settings: dict[str, Any]) -> None:
    """For a change that leaves the vectors as they are, such as a prompt for queries."""
    # An index that cannot be written to can still be searched.
    with suppress(OSError, LmkitError), claimed(folder, "--index"):
        write_json(folder / MANIFEST, read_json(folder / MANIFEST) | {"settings": settings})
