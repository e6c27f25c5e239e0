"""Divides a long text into parts that each fit a model."""

import math
import re

from lmkit.text.sentences import split_sentences
from lmkit.tokenization.tokenizer import Tokenizer

_SPARE_TOKENS = 4
"""A part's first word loses its space, and may then take more tokens."""
_AT_ONCE = 1024


def parts_that_fit(text: str, tokenizer: Tokenizer, room: int) -> list[str]:
    """Parts of at most `room` tokens that join to give the text again.

    They are alike in size, and end with sentences where they can.
    """
    room = max(room - _SPARE_TOKENS, 1)
    pieces = _pieces(split_sentences(text), tokenizer, room)
    left, size = sum(count for _, count in pieces), 0
    parts: list[list[str]] = [[]]
    for piece, count in pieces:
        even_size = left / math.ceil(left / room) if left else room
        if size and piece.strip() and (size + count > room or size >= even_size):
            parts.append([])
            left, size = left - size, 0
        parts[-1].append(piece)
        size += count
    return list(map("".join, parts))


def token_counts(texts: list[str], tokenizer: Tokenizer) -> list[int]:
    batches = (texts[start : start + _AT_ONCE] for start in range(0, len(texts), _AT_ONCE))
    return [len(ids) for batch in batches for ids in tokenizer.encode(batch)]


def _pieces(texts: list[str], tokenizer: Tokenizer, room: int) -> list[tuple[str, int]]:
    """The texts with their token counts. One too long is cut into words, and a word in halves."""
    found = []
    for text, count in zip(texts, token_counts(texts, tokenizer), strict=True):
        if count <= room or len(text) == 1:
            found.append((text, count))
        else:
            words, middle = re.findall(r"\s*\S+|\s+", text), len(text) // 2
            smaller = words if words[1:] else [text[:middle], text[middle:]]
            found += _pieces(smaller, tokenizer, room)
    return found
