"""Turns a file, however it was saved, into lines of text. Every reader starts here."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import charset_normalizer

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.readers.parquet import is_parquet, parquet_lines

STDIN = Path("-")
COMPRESSED = (".gz", ".xz", ".bz2")
MAX_LINE = 1 << 28
"""Characters in one line. A JSON file may be a single line, so the limit is generous."""
MAX_TEXT = 1 << 23
"""Characters in one text, which a tokenizer needs some hundred bytes each for."""

# Everything that some program or other takes for the end of a line.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_BLOCK = 1 << 20
_SAMPLE = 1 << 16
_IN_COMMON_USE = [
    *(f"cp125{number}" for number in range(8)),
    *("koi8_r", "cp932", "euc_jp", "gb18030", "big5", "cp949"),
]
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def within_limit(text: str, where: str) -> str:
    if len(text) > MAX_TEXT:
        raise LmkitError(f"{where}: a text of {len(text):,} characters; the limit is {MAX_TEXT:,}")
    return text


def as_texts(lines: Iterable[str], path: Path) -> Iterator[str]:
    """For a file whose every line is one text."""
    for number, line in enumerate(lines, 1):
        yield within_limit(line, f"{name_of(path)}, line {number}")


def on_one_line(text: str) -> str:
    return _LINE_BREAK.sub(" ", text)


def suffix_of(path: Path) -> str:
    """The suffix that tells the format, under any that tells the compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def find_files(names: Iterable[str]) -> list[Path]:
    """The files named, with each folder opened into its visible files in sorted order."""
    files = []
    for path in map(Path, names):
        if path != STDIN and not path.exists():
            raise LmkitError(f"{path} does not exist")
        if not path.is_dir() or path == STDIN:
            files.append(path)
            continue
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
        ]
        if not inside:
            raise LmkitError(f"the folder {path} holds no files")
        files += inside
    return files


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's lines without their ends.

    Only a line feed ends a line, with or without a carriage return before it. A carriage return
    alone does so in a file that has no line feed at all.
    """
    if is_parquet(path):
        yield from parquet_lines(path)
        return
    pending: list[str] = []
    size = count = 0
    try:
        for text in _decode(path, encoding):
            *whole, rest = text.split("\n")
            if whole:
                whole[0] = "".join([*pending, whole[0]])
                pending, size = [], 0
                count += len(whole)
                yield from (line.removesuffix("\r") for line in whole)
            pending.append(rest)
            size += len(rest)
            if size > MAX_LINE:
                raise _Unreadable(f"longer than {MAX_LINE:,} characters")
    except _Unreadable as fault:
        number = (count or "".join(pending).count("\r")) + 1
        raise LmkitError(f"{name_of(path)}, line {number}: {fault}") from None
    if last := "".join(pending):
        last = last.removesuffix("\r")
        yield from [last] if count else last.split("\r")


class _Unreadable(Exception):
    """A fault just after the text that has been handed out so far."""


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
            start = stream.peek(10)
            for magic, decompress in _DECOMPRESSORS.items():
                if start.startswith(magic):
                    stream = stack.enter_context(decompress(stream))
            while block := stream.read1(_BLOCK):
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"the archive is damaged ({error})"
        raise LmkitError(f"cannot read {name_of(path)}: {reason}") from error


def _decode(path: Path, encoding: str) -> Iterator[str]:
    blocks = _blocks(path)
    first = next(blocks, b"")
    if marked := next((name for mark, name in _MARKS.items() if first.startswith(mark)), None):
        encoding = marked
    elif encoding == "auto" and path.is_file():
        encoding = _detect(path, _blocks(path))
    elif encoding == "auto":
        blocks = iter(kept := list(blocks))
        encoding = _detect(path, [first, *kept])
    try:
        "".encode(encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise LmkitError(f"--encoding {encoding} is not a known text encoding") from None
    for number, block in enumerate(chain([first], blocks, [b""])):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            yield error.object[: error.start].decode(encoding, "replace")
            likely = _guess(error.object[max(0, error.start - _SAMPLE) : error.start + _SAMPLE])
            raise _Unreadable(
                f"the bytes are not valid {encoding}. The file may be in {likely}: "
                f"pass --encoding {likely}, or --encoding auto"
            ) from None
        except UnicodeError:
            raise _Unreadable(
                f"no byte-order mark; pass --encoding {encoding}-le or {encoding}-be"
            ) from None
        if "\0" in text:
            yield text[: text.index("\0")]
            raise _Unreadable(
                "a zero byte, so this is not a text file. "
                "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le"
            )
        yield text if number else text.removeprefix("\ufeff")


def _detect(path: Path, blocks: Iterable[bytes]) -> str:
    """UTF-8 if the whole file is valid in it, else a guess from the lines that are not ASCII."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    sample, valid = b"", True
    for block in chain(blocks, [b""]):
        if not sample and (wide := _unmarked_utf16(block)):
            return wide
        try:
            decoder.decode(block, final=not block)
        except UnicodeDecodeError:
            valid = False
            decoder.reset()
        if not block.isascii() and len(sample) < _BLOCK:
            sample += b"\n".join(line for line in block.split(b"\n") if not line.isascii())
    if valid:
        return "utf-8"
    likely = _guess(sample)
    log.warning("%s is not UTF-8; reading it as %s", name_of(path), likely)
    return likely


def _unmarked_utf16(block: bytes) -> str | None:
    even, odd = block[0:_SAMPLE:2].count(0), block[1:_SAMPLE:2].count(0)
    if max(even, odd) * 20 <= len(block[:_SAMPLE]) or min(even, odd) * 10 > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _guess(sample: bytes) -> str:
    """A few accents fit many code pages equally well. Windows-1252 is then the likeliest."""
    best = charset_normalizer.from_bytes(sample, cp_isolation=_IN_COMMON_USE).best()
    western = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]).best()
    if western and (best is None or western.coherence >= best.coherence - 0.05):
        return "cp1252"
    return best.encoding if best else "latin-1"
