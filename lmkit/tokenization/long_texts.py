"""Divides a long text into parts that each fit a model."""

import math
import re
from collections.abc import Sequence

from lmkit.text.sentences import split_sentences
from lmkit.tokenization.tokenizer import Tokenizer

_SPARE_TOKENS = 4
"""A part's first word loses its space, and may then take more tokens."""


def parts_that_fit(text: str, tokenizer: Tokenizer, room: int) -> list[str]:
    """Parts of at most `room` tokens, alike in size, that end with sentences where they can."""
    if len(tokenizer.encode([text])[0]) <= room:
        return [text]
    room = max(room - _SPARE_TOKENS, 1)
    pieces = _pieces(split_sentences(text), tokenizer, room)
    left, parts, size = sum(count for _, count in pieces), [""], 0
    for piece, count in pieces:
        even_size = left / math.ceil(left / room) if left else room
        if size and (size + count > room or size >= even_size):
            parts, left, size = [*parts, ""], left - size, 0
        parts[-1], size = parts[-1] + piece, size + count
    return [part for part in parts if part.strip()]


def joined_parts(outputs: Sequence[str]) -> str:
    """The output for a whole text, from those for its parts."""
    return " ".join(filter(None, map(str.strip, outputs))) if outputs[1:] else outputs[0]


def _pieces(texts: list[str], tokenizer: Tokenizer, room: int) -> list[tuple[str, int]]:
    """The texts with their token counts. One too long is cut into words, and a word in halves."""
    found = []
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        if len(ids) <= room or len(text) == 1:
            found.append((text, len(ids)))
        else:
            words, middle = re.findall(r"\s*\S+|\s+", text), len(text) // 2
            smaller = words if words[1:] else [text[:middle], text[middle:]]
            found += _pieces(smaller, tokenizer, room)
    return found
