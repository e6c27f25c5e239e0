"""What fairseq-preprocess wrote, read in place as a data folder."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkit.checkpoints.fairseq.dictionary import find_dictionary, language_pairs, read_symbols
from lmkit.data.store import Columns, DataFolder, Ragged
from lmkit.errors import LmkitError
from lmkit.io.readers.lines import read_lines

_HEADER, _MAGIC = struct.Struct("<9sQBQ"), b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_END = 2
_DIGESTED_BYTES = 1 << 22


def is_fairseq_data(path: Path) -> bool:
    return any(path.glob("dict*.txt")) or (path / "input0" / "dict.txt").is_file()


@dataclass(frozen=True)
class _WithoutEnds:
    """The tokens of a .bin file, as if no line had its </s>. It is read by slices alone."""

    stored: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop = part.start, min(part.stop, len(self))
        if start >= stop:
            return self.stored[:0]
        first, last = self.offsets.searchsorted([start, stop - 1], "right") - 1
        ends = self.offsets[first + 1 : last + 1] - start + np.arange(last - first)
        return np.delete(self.stored[start + first : stop + last], ends)


def read_indexed(prefix: Path, vocabulary: int) -> Ragged:
    index, values = (prefix.with_name(f"{prefix.name}.{suffix}") for suffix in ("idx", "bin"))
    if not (index.is_file() and values.is_file()):
        raise LmkitError(f"{index} or its .bin file is missing")
    with index.open("rb") as file:
        magic, version, code, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
        raise LmkitError(f"{index} is not of fairseq's --dataset-impl mmap, the one lmkit reads")
    if not count or index.stat().st_size != _HEADER.size + 12 * count:
        raise LmkitError(f"{index} is empty, cut short, or not fairseq's")
    lengths, dtype = np.fromfile(index, "<i4", count, offset=_HEADER.size), np.dtype(_TYPES[code])
    edges = np.r_[0, lengths.cumsum(dtype=np.int64)]
    if lengths.min() < 1 or edges[-1] * dtype.itemsize != values.stat().st_size:
        raise LmkitError(f"{values} does not have the size that its .idx file states")
    stored = np.memmap(values, dtype, "r").view(np.ndarray)
    # All of a large corpus would take long to check, and a wrong dictionary shows early.
    start = stored[:_DIGESTED_BYTES]
    if not 0 <= start.min() <= start.max() < vocabulary:
        raise LmkitError(f"{values} holds ids that its dictionary lacks")
    if (stored[edges[1:1000] - 1] != _END).any():
        raise LmkitError(f"the lines of {values} do not end in </s>")
    offsets = edges - np.arange(len(edges))
    view: Any = _WithoutEnds(stored, offsets)
    return Ragged(view, offsets)


class FairseqData(DataFolder):
    """Parallel text, a corpus, or the input0/, input1/ and label/ of sentence prediction."""

    def __init__(self, path: Path, source: str | None = None, target: str | None = None) -> None:
        self.path, self.dataset, self.text_columns = path, None, []
        self.languages = {}
        if (path / "input0").is_dir():
            self.task = "regression" if any(path.glob("label/*.label")) else "classification"
            self._files = {"text": "input0/{}"}
            self._files |= {"second": "input1/{}"} if (path / "input1").is_dir() else {}
        elif pairs := language_pairs(path):
            self.task, (source, target) = "translation", self._direction(pairs, source, target)
            self.languages = {"source_lang": source, "target_lang": target}
            pair = "-".join((source, target) if (source, target) in pairs else (target, source))
            self._files = {"source": f"{{}}.{pair}.{source}", "target": f"{{}}.{pair}.{target}"}
        else:
            # --only-source with a language gives names such as train.de-None.de.idx.
            named = (file.stem.partition(".")[2] for file in path.glob("*.*-None.*.idx"))
            self.task, self._files = "text", {"text": f"{{}}.{next(named, '')}".rstrip(".")}
        pattern = next(iter(self._files.values())).format("*")
        names = sorted(file.name.split(".")[0] for file in path.glob(f"{pattern}.idx"))
        if not names or not (tokenizer := find_dictionary(path, source, target)):
            raise LmkitError(f"{path} lacks the .idx files or dictionaries of fairseq-preprocess")
        self.tokenizer = tokenizer
        self.splits = {name: {"counts": {}} for name in names}
        self.digests = {name: self._digest(name) for name in names}

    def _direction(
        self, pairs: list[tuple[str, str]], source: str | None, target: str | None
    ) -> tuple[str, str]:
        if source and target and {(source, target), (target, source)} & set(pairs):
            return source, target
        if source or target or len(pairs) > 1:
            listed = ", ".join(map("-".join, pairs))
            raise LmkitError(f"{self.path} holds {listed}; choose one with -s and -t")
        return pairs[0]

    def _digest(self, split: str) -> str:
        digest = hashlib.sha256()
        for pattern in self._files.values():
            if (path := self.path / f"{pattern.format(split)}.bin").is_file():
                with path.open("rb") as file:
                    digest.update(file.read(_DIGESTED_BYTES) + b"%d" % path.stat().st_size)
        return digest.hexdigest()[:16]

    def open(self, split: str) -> Columns:
        self.require_split(split)
        columns: Columns = {}
        for name, pattern in self._files.items():
            prefix = self.path / pattern.format(split)
            # A test set may have been made with --only-source.
            if name != "target" or split == "train" or Path(f"{prefix}.idx").exists():
                side = self.tokenizer.for_sources if name == "source" else self.tokenizer
                columns[name] = read_indexed(prefix, len(side))
        if self.task == "text":
            return _corpus(columns["text"])
        if self.task != "translation":
            columns["label"] = Ragged.of_texts(self._labels(split))
        elif split != "train" and (targets := columns.get("target")):
            texts = [self.tokenizer.decode(targets[index]) for index in range(len(targets))]
            columns["reference"] = Ragged.of_texts(texts)
        if len(set(map(len, columns.values()))) > 1:
            raise LmkitError(f"the {split} files in {self.path} differ in their number of lines")
        return columns

    def _labels(self, split: str) -> list[str]:
        folder = self.path / "label"
        if self.task == "regression":
            return [line.strip() for line in read_lines(folder / f"{split}.label")]
        names = read_symbols(folder / "dict.txt")
        labels = read_indexed(folder / split, len(names))
        return [" ".join(names[each] for each in labels[index]) for index in range(len(labels))]


def _corpus(lines: Ragged) -> Columns:
    """The columns of a corpus. Each line counts as a sentence, and an empty one ends a document."""
    is_text = lines.lengths > 0
    return {
        "text": Ragged(lines.values, np.r_[lines.offsets[:-1][is_text], lines.offsets[-1]]),
        "opens_document": np.r_[True, ~is_text[:-1]][is_text],
    }
