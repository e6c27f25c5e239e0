import bz2
import gzip
import io
import lzma
import sys

import pytest

from lmkit import LmkitError
from lmkit.io.readers import encodings, lines
from lmkit.io.readers.lines import find_files, read_lines

LINES = ["Ça va, très bien: déjà vu.", "", "A naïve café owner said “no”."]
TEXT = "\n".join(LINES) + "\n"


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "file").write_bytes(content)
    return list(read_lines(tmp_path / "file", encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "auto"])
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT[:-1].encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        lzma.compress(TEXT.encode()),
        bz2.compress(TEXT.encode()),
        # One block that is stored as it is.
        b"\x28\xb5\x2f\xfd\0\0"
        + (8 * len(TEXT.encode()) + 1).to_bytes(3, "little")
        + TEXT.encode(),
    ],
    ids=["plain", "unended", "bom", "utf-16", "utf-32", "crlf", "cr", "gz", "xz", "bz2", "zst"],
)
def test_however_it_was_saved(content, encoding, tmp_path):
    assert read(tmp_path, content, encoding) == LINES


def test_only_a_line_feed_ends_a_line(tmp_path):
    assert read(tmp_path, "a\rb\fc\u2028d\x85e\nf\n".encode()) == ["a\rb\fc\u2028d\x85e", "f"]


@pytest.mark.parametrize(
    ("saved", "option"),
    [("cp1252", "cp1252"), ("cp1252", "auto"), ("utf-8", "auto"), ("utf-16-le", "auto")],
)
def test_other_encodings(saved, option, tmp_path):
    assert read(tmp_path, TEXT.encode(saved), option) == LINES


def test_bad_bytes_are_reported_with_their_line_and_a_likely_encoding(tmp_path):
    with pytest.raises(LmkitError, match=r"file, line 3: .* --encoding cp1252"):
        read(tmp_path, b"one\ntwo\n" + TEXT.encode("cp1252"))


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "utf-8", "archive is damaged"),
        (b"text\n\0\1\2", "utf-8", "line 2: a zero byte"),
        (b"text", "klingon", "--encoding klingon"),
        (b"a\n" + b"b" * 100, "utf-8", "line 2: longer than 50"),
    ],
)
def test_unreadable_files(content, encoding, message, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 50)
    with pytest.raises(LmkitError, match=message):
        read(tmp_path, content, encoding)


def test_folders_give_their_visible_files_in_order(tmp_path):
    for name in ("b.txt", "a/z.txt", ".DS_Store", ".git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files([str(tmp_path)]) == [tmp_path / "a/z.txt", tmp_path / "b.txt"]


@pytest.mark.parametrize("saved", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_long_file_through_a_name_and_through_a_pipe(saved, compress, tmp_path, monkeypatch):
    monkeypatch.setattr(encodings, "_SAMPLE", 5000)
    content = compress((TEXT * 999).replace("\n", "\r\n").encode(saved))
    assert read(tmp_path, content, "auto") == LINES * 999
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    assert list(read_lines(lines.STDIN, "auto")) == LINES * 999
    assert not sys.stdin.closed


def test_the_content_tells_the_compression_whatever_the_name_says(tmp_path):
    (tmp_path / "unpacked.gz").write_text(TEXT)
    assert list(read_lines(tmp_path / "unpacked.gz")) == LINES


def test_a_guess_looks_at_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(encodings, "_SAMPLE", 10)
    assert read(tmp_path, "é\n".encode() * 99 + TEXT.encode("cp1252"), "auto")[-3:] == LINES


def test_a_byte_order_mark_alone_is_an_empty_file(tmp_path):
    assert read(tmp_path, "".encode("utf-16")) == []
