"""A data folder: a tokenizer, a manifest, and each split's columns as memory-mapped arrays.

A column has one entry per record. `SPLIT.COLUMN.bin` holds the values end to end. Where an entry
is a list, `SPLIT.COLUMN.idx` holds the offset of each, and of the end, as 64-bit integers.
"""

import hashlib
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmkit.data.sizes import derangement
from lmkit.errors import LmkitError
from lmkit.io.files import read_versioned, write_json
from lmkit.progress import log
from lmkit.tokenization.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 20
_BLOCK = 1 << 22
_SAMPLED_STRETCHES, _STRETCH = 1024, 4096
_OFFSET = np.dtype("<i8")


def copied_out(part: np.ndarray) -> np.ndarray:
    """For a sample of a mapped file. The megabytes that Linux maps around it are let go again."""
    copy, owner = part.copy(), part.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
    return copy


@dataclass(frozen=True)
class Ragged:
    """A list of arrays, stored end to end."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: list[Any], dtype: Any) -> Self:
        offsets = np.zeros(len(rows) + 1, _OFFSET)
        np.cumsum([len(row) for row in rows], out=offsets[1:])
        if rows and isinstance(rows[0], np.ndarray):
            return cls(np.concatenate(rows, dtype=dtype, casting="unsafe"), offsets)
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def of_texts(cls, texts: list[str]) -> Self:
        encoded = [text.encode() for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=_OFFSET)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]].astype(np.int64)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def lengths_at(self, indices: np.ndarray) -> np.ndarray:
        return self.offsets[indices + 1] - self.offsets[indices]

    def lengths_in_blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, max(len(self), 1), _BLOCK):
            yield np.diff(self.offsets[start : start + _BLOCK + 1])

    def sampled_values(self) -> np.ndarray:
        """All the values, or of a long column some four million, in evenly spaced stretches."""
        stride = max(len(self.values) // _SAMPLED_STRETCHES, _STRETCH)
        starts = range(0, len(self.values) + 1, stride)
        stretches = [copied_out(self.values[n : n + _STRETCH]) for n in starts]
        return np.concatenate(stretches, dtype=np.int64)

    def token_counts(self, size: int) -> np.ndarray:
        """How often each id below `size` is among the `sampled_values`."""
        return np.bincount(self.sampled_values(), minlength=size)

    def select(self, indices: np.ndarray) -> Self:
        return self.of([self[index] for index in indices], np.int64)

    def shuffled(self) -> Self:
        return self.select(derangement(len(self)))

    def text(self, index: int) -> str:
        return self.values[self.offsets[index] : self.offsets[index + 1]].tobytes().decode()

    def texts(self) -> list[str]:
        return [self.text(index) for index in range(len(self))]


Columns = dict[str, Any]
"""Names to `Ragged` columns, or to plain arrays where a record has a single number."""


class StoredColumns(Columns):
    """The columns of a split on disk."""

    folder: Path
    digest: str

    @property
    def stored_bytes(self) -> int:
        arrays = (vars(x).values() if isinstance(x, Ragged) else [x] for x in self.values())
        return sum(array.nbytes for array in chain(*arrays))


def grouped(rows: list[list[int]], counts: list[int], dtype: Any) -> tuple[Ragged, Ragged]:
    """For records that have several rows each: their values together, and the rows' lengths."""
    flat, edges = Ragged.of(rows, dtype), np.cumsum([0, *counts], dtype=_OFFSET)
    return Ragged(flat.values, flat.offsets[edges]), Ragged(flat.lengths.astype("<u4"), edges)


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if len(tokenizer) <= 1 << 16 else "<u4")


def write_split(folder: Path, split: str, blocks: Iterable[Columns]) -> dict[str, Any]:
    """Append block after block to a split's files. Returns its entry for the manifest."""
    columns: dict[str, dict[str, Any]] = {}
    digests: dict[str, Any] = {}
    records = 0

    def append(name: str, array: np.ndarray) -> None:
        digests.setdefault(name, hashlib.sha256()).update(data := array.tobytes())
        with (folder / f"{split}.{name}").open("ab") as file:
            file.write(data)

    for block in blocks:
        for name, column in block.items():
            ragged = isinstance(column, Ragged)
            values = column.values if ragged else column
            entry = columns.setdefault(
                name, {"dtype": values.dtype.str, "ragged": ragged, "size": 0}
            )
            if ragged:
                append(f"{name}.idx", column.offsets[1 if records else 0 :] + entry["size"])
            append(f"{name}.bin", values)
            entry["size"] += len(values)
        records += len(column)
    files = {name: _sampled_digest(folder / f"{split}.{name}") for name in digests}
    return {
        "records": records,
        "columns": columns,
        "digest": _joint_digest(digests),
        "files": files,
    }


def _joint_digest(digests: dict[str, Any]) -> str:
    return hashlib.sha256(b"".join(digests[x].digest() for x in sorted(digests))).hexdigest()[:16]


def _sampled_digest(path: Path) -> str:
    """A hash of a small file, or of evenly spread parts of a large one, to bound the cost."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def write_manifest(
    folder: Path,
    task: str,
    tokenizer: Tokenizer,
    splits: dict[str, dict[str, Any]],
    dataset: str | None = None,
    text_columns: tuple[str, ...] = (),
    languages: dict[str, str] | None = None,
) -> None:
    tokenizer.save(folder)
    manifest = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "dataset": dataset,
        "text_columns": text_columns,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "for_whole_texts": True,
        "splits": splits,
    }
    write_json(folder / MANIFEST, manifest | ({"languages": languages} if languages else {}))


class DataFolder:
    """What `lmkit preprocess` wrote, opened for reading: lmkit's data-bin."""

    is_for_whole_texts = False
    """It was made when the commands that use it no longer cut long texts by default."""

    def __init__(self, path: Path) -> None:
        if not (path / MANIFEST).is_file():
            problem = "is not a data folder" if path.exists() else "does not exist"
            raise LmkitError(f"{path} {problem}; make one with `lmkit preprocess`")
        manifest = read_versioned(path / MANIFEST, FORMAT_VERSION)
        self.path = path
        try:
            self.task: str = manifest["task"]
            self.dataset: str | None = manifest["dataset"]
            self.text_columns: list[str] = manifest["text_columns"]
            self.languages: dict[str, str] = manifest.get("languages", {})
            self.is_for_whole_texts = manifest.get("for_whole_texts", False)
            self.splits: dict[str, dict[str, Any]] = manifest["splits"]
            self.digests = {name: split["digest"] for name, split in self.splits.items()}
        except (KeyError, TypeError, AttributeError) as error:
            raise LmkitError(f"{path / MANIFEST} is damaged: {error!r}") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.path)

    def require_tokenizer(self, tokenizer: Tokenizer, model: str, training: bool = False) -> None:
        """Refuses another tokenizer. In training, a model may yet get the data's source one."""
        sides = 1 if training and not tokenizer.source else 2
        if tokenizer.fingerprints[:sides] != self.tokenizer.fingerprints[:sides]:
            raise LmkitError(
                f"the data in {self.path} and the model {model} have different tokenizers; "
                f"run `lmkit preprocess` again with --tokenizer {model}"
            )
        if split := tokenizer.markers.keys() - self.tokenizer.markers.keys():
            log.warning(
                "%s has any %s in pieces; `lmkit preprocess` keeps it whole", self.path, min(split)
            )

    def require_split(self, split: str) -> None:
        if split not in self.splits:
            raise LmkitError(f"{self.path} has no {split} split, only {', '.join(self.splits)}")

    def open(self, split: str) -> Columns:
        self.require_split(split)
        try:
            columns = self._columns(split)
            self._verify(split)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise LmkitError(f"{self.path / MANIFEST} is damaged: {error!r}") from error
        return columns

    def _verify(self, split: str) -> None:
        entry = self.splits[split]
        if "files" in entry:
            paths = {self.path / f"{split}.{name}": each for name, each in entry["files"].items()}
            damaged = [str(path) for path in paths if _sampled_digest(path) != paths[path]]
        else:
            # A manifest may have only the one digest of all of a split.
            files = [x for name in entry["columns"] for x in self.path.glob(f"{split}.{name}.???")]
            if sum(file.stat().st_size for file in files) > 4 * _SAMPLES * _SAMPLE_BYTES:
                return
            digests = {file.name: hashlib.sha256(file.read_bytes()) for file in files}
            is_whole = _joint_digest(digests) == entry["digest"]
            damaged = [] if is_whole else [f"one of {', '.join(map(str, sorted(files)))}"]
        if damaged:
            raise LmkitError(f"{damaged[0]} is damaged; run `lmkit preprocess` again")

    def _columns(self, split: str) -> Columns:
        entry, columns = self.splits[split], StoredColumns()
        columns.folder, columns.digest = self.path, self.digests[split]
        for name, column in entry["columns"].items():
            stem = f"{split}.{name}"
            values: Any = self._map(f"{stem}.bin", np.dtype(column["dtype"]), column["size"])
            if column["ragged"]:
                values = Ragged(values, self._map(f"{stem}.idx", _OFFSET, entry["records"] + 1))
            columns[name] = values
        return columns

    def _map(self, name: str, dtype: np.dtype, size: int) -> np.ndarray:
        path = self.path / name
        if not path.is_file() or path.stat().st_size != size * dtype.itemsize:
            raise LmkitError(f"{path} is missing or cut short; run `lmkit preprocess` again")
        # A plain view: slicing a memmap object costs several times more.
        return np.memmap(path, dtype, "r").view(np.ndarray) if size else np.empty(0, dtype)
