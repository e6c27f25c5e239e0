"""Finds what training targets hold that a model's tokenizer could never write."""

import unicodedata
from collections.abc import Iterator

import numpy as np

from lmkit.data.store import Ragged
from lmkit.tokenization.tokenizer import Tokenizer

_AT_ONCE = 1 << 14
_CEDILLAS = str.maketrans("şţŞŢ", "șțȘȚ")


def lost_characters(references: Ragged, tokenizer: Tokenizer) -> list[str]:
    """Those that come back from their tokens neither in a target nor alone.

    Another form of the same character will do, as `...` does for an ellipsis.
    """

    def survives(character: str, text: str) -> bool:
        back = tokenizer.decode(tokenizer.encode([text])[0], tokenizer.markers)
        return _plain(character) in _plain(back)

    return sorted(
        character
        for character, text in _examples(references)
        if unicodedata.category(character)[0] in "LMNPS" or character == "\n"
        if not (survives(character, text) or survives(character, f"a{character}a"))
    )


def markers_in(targets: Ragged, tokenizer: Tokenizer) -> list[str]:
    """Decoding leaves such tokens out, unless a model was taught to write them."""
    if not tokenizer.markers:
        return []
    size = 64 * _AT_ONCE
    blocks = (targets.values[n : n + size] for n in range(0, len(targets.values), size))
    used = {token for block in blocks for token in np.unique(block).tolist()}
    return [spelling for spelling, token in tokenizer.markers.items() if token in used]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKD", text.translate(_CEDILLAS)).replace(" ", "")


def _examples(references: Ragged) -> Iterator[tuple[str, str]]:
    """Each distinct character, with the words around it where it first stands."""
    seen: set[str] = set()
    for first in range(0, len(references), _AT_ONCE):
        edges = references.offsets[first : first + _AT_ONCE + 1]
        block = references.values[edges[0] : edges[-1]]
        text = np.insert(block, edges[1:] - edges[0], ord(" ")).tobytes().decode()
        for character in set(text) - seen:
            place = text.index(character)
            seen.add(character)
            yield character, text[max(place - 40, 0) : place + 40]
