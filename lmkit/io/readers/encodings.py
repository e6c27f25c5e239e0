"""Guesses a file's encoding, for `--encoding auto`."""

import codecs
from collections.abc import Iterable

import regex
from charset_normalizer import from_bytes

from lmkit.errors import LmkitError

_SAMPLE = 1 << 20
_IN_COMMON_USE = [
    *(f"cp125{number}" for number in range(8)),
    *("utf_16_le", "utf_16_be", "koi8_r", "cp932", "euc_jp", "gb18030", "big5", "cp949"),
]
_ALPHABETS = {
    "cp1252": "àâæçéèêëîïôœùûüÿ äöüßé áéíóúñü áâãàçéêíóôõúü àèéìíòóùú àçéèíïòóúü æøåäöé áðéíóúýþæö "
    "äöõüšž áéèëíïóöúü",
    "cp1250": "ăâîşţ ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű čćđšž",
    "cp1254": "âçğıi̇îöşûü",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž",
}
"""The letters beyond ASCII of each language that a Latin code page is used for."""
_IN_WORDS = regex.compile(r"(?V1)[\p{L}--[\p{ASCII}ªºµ]]|[^\p{ASCII}\p{P}\p{Z}\p{Cf}´](?=\p{L})")


def decode_truncated(last_line: bytes, follows_ascii: bool) -> str | None:
    """Decode a line of UTF-8 that may end inside a character. None if it is not UTF-8.

    One such byte after nothing but ASCII is as likely to be a letter of a code page.
    """
    try:
        text, size = codecs.utf_8_decode(last_line, "strict", False)
    except UnicodeDecodeError:
        return None
    is_doubtful = follows_ascii and text.isascii() and len(last_line) - size == 1
    return None if is_doubtful else text


def guessed_encoding(lines: Iterable[bytes], name: str) -> str:
    sample, is_ascii = bytearray(), True
    for line in lines:
        if b"\0" in line or decode_truncated(line, is_ascii) is None:
            sample += line
        is_ascii = is_ascii and line.isascii()
        if len(sample) > _SAMPLE:
            break
    if not sample:
        return "utf-8"
    # UTF-16 needs an even length.
    fitting = from_bytes(bytes(sample) + b"\n" * (len(sample) % 2), cp_isolation=_IN_COMMON_USE)
    best = fitting.best()
    western = [each.coherence for each in fitting if "cp1252" in each.could_be_from_charset]
    is_western = best and western and western[0] >= best.coherence - 0.05
    if best and best.encoding not in _ALPHABETS and not is_western:
        return best.encoding
    # The library cannot tell the Latin code pages apart, but a text has one language's letters.
    texts = {page: sample.decode(page, "replace") for page in _ALPHABETS}
    pages = [page for page, text in texts.items() if _is_in_one_alphabet(text, page)]
    if "cp1252" in pages or len({texts[page] for page in pages}) == 1:
        return pages[0]
    # English borrows words from several languages, and old files have a few stray bytes.
    strange = _count_foreign(texts["cp1252"], set(_ALPHABETS["cp1252"]) - set("þðý"))
    if not pages and 100 * strange <= len(sample):
        return "latin-1" if "\ufffd" in texts["cp1252"] else "cp1252"
    likely = " or ".join(pages or _ALPHABETS)
    raise LmkitError(f"{name} is not UTF-8, and may be in {likely}; choose with --encoding")


def _count_foreign(text: str, alphabet: set[str]) -> int:
    """How many characters of its words are neither ASCII nor in the alphabet."""
    return sum(not alphabet.issuperset(each.lower()) for each in _IN_WORDS.findall(text))


def _is_in_one_alphabet(text: str, page: str) -> bool:
    """Whether the text has the letters of one language, but for a foreign name or two."""
    fewest = min(_count_foreign(text, set(each)) for each in _ALPHABETS[page].split())
    return "\ufffd" not in text and 30 * fewest <= _count_foreign(text, set())
