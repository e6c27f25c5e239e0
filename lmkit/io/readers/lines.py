"""Turns a file, however it was saved, into lines of text. Every reader starts here."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer.utils import identify_sig_or_bom
from xopen import xopen

from lmkit.errors import LmkitError
from lmkit.io.readers.encodings import decode_truncated, guessed_encoding
from lmkit.io.readers.hub import fetch, is_on_hub
from lmkit.progress import log

STDIN = Path("-")
COMPRESSED = (".gz", ".xz", ".bz2", ".zst")
TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_LINE = 1 << 28
"""Characters in one line. A JSON file may be a single line, so the limit is generous."""
MAX_TEXT = 1 << 24
"""Characters in one text, all of whose tokens are held in memory."""

# Everything that some program or other takes for the end of a line.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NOT_TEXT_FILES = {
    b"PK\3\4": "a zip archive or an office document; unpack it, or save it as text or .xlsx",
    b"x\x9c": "compressed with zlib, as spaCy's .spacy files are; save a row for each text",
    b"\xff\xff\xff\xff": "an Arrow file; save the data set with its to_parquet()",
    b"ARROW1\0": "an Arrow or Feather file; save the table as Parquet",
    b"\x80\x04\x95": "a pickle; save the table as Parquet or CSV",
    b"\x80\x05\x95": "a pickle; save the table as Parquet or CSV",
    b"%PDF-": "a PDF file; extract its text first",
    b"PAR1\x15": "a Parquet file, which can be read only as a table, and not through a pipe",
    b"version https://git-lfs": "only a pointer to a file; fetch that with `git lfs pull`",
}
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
"""xopen goes by the first three letters, with which a text can start too."""


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def line_of(path: Path, number: int) -> str:
    return f"{name_of(path)}, line {number}"


def first_nonblank(lines: Iterable[str]) -> str:
    return next((line for line in lines if line.strip()), "")


def is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def within_limit(text: str, where: str, limit: int | None = None) -> str:
    if len(text) > (limit := limit or MAX_TEXT):
        raise LmkitError(f"{where}: a text of {len(text):,} characters; the limit is {limit:,}")
    return text


def as_texts(lines: Iterable[str], path: Path) -> Iterator[str]:
    """Yield the lines of a file whose every line is one text, and refuse any that is too long."""
    for number, line in enumerate(lines, 1):
        yield within_limit(line, line_of(path, number))


def on_one_line(text: str) -> str:
    return _LINE_BREAK.sub(" ", text)


def as_cell(text: str) -> str:
    """The text with spaces for its tabs and line breaks, to be one field of a TSV."""
    return on_one_line(text).replace("\t", " ")


def suffix_of(path: Path) -> str:
    """The suffix that tells the format, under any that tells the compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def find_files(names: Iterable[str]) -> list[Path]:
    """The files named, with each folder opened into its visible files in sorted order."""
    files = []
    for name in names:
        if is_on_hub(name):
            files += fetch(name)
        elif (path := Path(name)) == STDIN:
            files.append(path)
        elif not path.exists():
            raise LmkitError(f"{path} does not exist")
        elif not path.is_dir():
            files.append(path)
        elif inside := sorted(file for file in path.rglob("*") if _is_visible_file(file, path)):
            files += inside
        else:
            raise LmkitError(f"the folder {path} holds no files")
    return files


def _is_visible_file(file: Path, folder: Path) -> bool:
    return file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's lines without their ends.

    Only a line feed ends a line, with or without a carriage return before it. A carriage return
    alone does so in a file that has no line feed at all.
    """
    number, is_ascii = 0, True
    with _opened(path, encoding) as text:
        for ended in iter(partial(text.readline, MAX_LINE + 2), ""):
            is_ascii = is_ascii and ended.isascii() if ended.endswith("\n") else is_ascii
            if not ended.endswith("\n") and text.encoding == "utf-8":
                ended = _without_half_character(ended, is_ascii, path)
            bare = ended.removesuffix("\n").removesuffix("\r")
            is_whole_file = not (number or ended.endswith("\n") or len(bare) > MAX_LINE)
            for line in bare.split("\r") if is_whole_file else [bare]:
                number += 1
                if len(line) > MAX_LINE or _NOT_TEXT.search(line):
                    fault = _why_unreadable(line, text.encoding)
                    raise LmkitError(f"{line_of(path, number)}: {fault}")
                if ended != "\ufeff":
                    yield line if number > 1 else line.removeprefix("\ufeff")


def read_document(path: Path, encoding: str) -> str:
    """A whole file as one text, with a line feed between its lines."""
    lines, size = [], -1
    for line in read_lines(path, encoding):
        lines.append(line)
        if (size := size + len(line) + 1) > MAX_TEXT:
            raise LmkitError(f"{name_of(path)} is over the limit of {MAX_TEXT:,} characters")
    return "\n".join(lines)


def _without_half_character(line: str, follows_ascii: bool, path: Path) -> str:
    """Drop an incomplete last character, such as `head -c` leaves."""
    if not _NOT_TEXT.match(line[-1]):
        return line
    if (whole := decode_truncated(line.encode(errors="surrogateescape"), follows_ascii)) is None:
        return line
    log.warning("%s ends in the middle of a character, which is left out", name_of(path))
    return whole


def require_rereadable(paths: Iterable[Path], reader: str, other_way: str = "") -> None:
    """Refuse a pipe, which would be empty the second time."""
    for path in paths:
        if not path.is_file():
            advice = f"save it as a file, or {other_way}" if other_way else "save it as a file"
            raise LmkitError(f"{reader} reads {name_of(path)} more than once; {advice}")


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    name = name_of(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            # With no name to go by, xopen tells the compression from the content.
            nameless = file if path == STDIN else os.fdopen(file.fileno(), "rb", closefd=False)
            start = nameless.peek(10) if hasattr(nameless, "peek") else b""
            is_text = start.startswith(b"BZh") and not _BZIP2.match(start)
            stream: Any = nameless if is_text else xopen(nameless, "rb", threads=0)
            if not hasattr(stream, "peek") or (encoding == "auto" and not path.is_file()):
                stream = io.BufferedReader(io.BytesIO(stream.read()))
            for start, kind in _NOT_TEXT_FILES.items():
                if stream.peek(len(start)).startswith(start):
                    raise LmkitError(f"{name} is {kind}")
            if (marked := identify_sig_or_bom(stream.peek(4))[0]) in ("utf_8", "utf_16", "utf_32"):
                encoding = marked.replace("_", "-")
            elif encoding == "auto":
                encoding = guessed_encoding(iter(partial(stream.readline, MAX_LINE), b""), name)
                stream.seek(0)
                if encoding != "utf-8":
                    log.warning("%s is not UTF-8; reading it as %s", name, encoding)
            text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n")
            try:
                yield text
            finally:
                text.detach()  # Or it would close standard input.
    except LookupError:
        raise LmkitError(f"--encoding {encoding} is not a known text encoding") from None
    except UnicodeError as error:
        raise LmkitError(f"{name} is not in {encoding} ({error}); see --encoding") from None
    except LmkitError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        reason = getattr(error, "strerror", None) or f"the archive is damaged ({error})"
        raise LmkitError(f"cannot read {name}: {reason}") from error


def _why_unreadable(line: str, encoding: str) -> str:
    if "\0" in line:
        return "a zero byte, so this is not a text file. If it is UTF-16, pass --encoding auto"
    if len(line) > MAX_LINE:
        return f"longer than {MAX_LINE:,} characters"
    try:
        likely = guessed_encoding([line.encode(encoding, "surrogateescape")], "it")
        advice = f"The file may be in {likely}: pass --encoding {likely}, or --encoding auto"
    except LmkitError as error:
        advice = f"As for the file, {error}"
    return f"the bytes are not valid {encoding}. {advice}"
