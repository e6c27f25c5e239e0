"""Keeps phrases out of outputs, however their letters might be divided into tokens."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.runtime.devices import to_device
from lmkit.text.words import is_in_word, whole_words
from lmkit.tokenization.tokenizer import Tokenizer

_BASE, _MODULUS = 0x100000001B3, 1 << 64


class BannedPhrases:
    """Bans each token that would complete a phrase as whole words.

    The texts that a beam ends with are known by polynomial hashes, which its tokens' own hashes
    add up to. So the check stays on the device, and needs no state.
    """

    def __init__(self, phrases: tuple[str, ...], spellings: list[bytes]) -> None:
        self._phrases, self._spellings = phrases, spellings
        cases = (str, str.lower, str.upper, str.title, lambda x: x[0].upper() + x[1:])
        self._forms = sorted({case(phrase) for phrase in phrases for case in cases})
        self._longest = 1 + max(len(form.encode()) for form in self._forms)
        self._tables: dict[torch.device, list[Tensor]] = {}

    def __repr__(self) -> str:
        return f"BannedPhrases({self._phrases})"

    def __deepcopy__(self, memo: object) -> "BannedPhrases":
        return self

    def apply(self, log_probs: Tensor, history: Tensor) -> None:
        if (device := history.device) not in self._tables:
            self._tables[device] = [
                to_device(x, device) for x in (self._of_tokens(), self._completions())
            ]
        (hashes, shifts, ends_in_word), (wanted, needs_boundary, tokens) = self._tables[device]
        # The latest token comes first. An empty one after it stands for the empty text.
        recent = F.pad(history[:, :, -self._longest :], (1, 1), value=-1).flip(2)
        own = recent[:, :, :-1]
        endings = (hashes[own] * shifts[own].cumprod(2).roll(1, 2)).cumsum(2)
        matches = endings[..., None] == wanted
        matches &= (ends_in_word[recent[:, :, 1:], None] * needs_boundary) == 0
        log_probs.index_add_(2, tokens, torch.where(matches.any(2), -torch.inf, 0.0))

    def _of_tokens(self) -> Tensor:
        """(3, tokens + 1): hashes, the factors that make room for them, and which end in a word."""
        rows = [
            (_hash(x), pow(_BASE, len(x), _MODULUS), is_in_word(x.decode(errors="replace")[-1:]))
            for x in (*self._spellings, b"")
        ]
        return torch.from_numpy(np.array(rows, np.uint64).view(np.int64).T.copy())

    def _completions(self) -> Tensor:
        """(3, count): a text's hash, whether it must start a word, and a token banned after it."""
        ordered = sorted((x, token) for token, x in enumerate(self._spellings))
        rows = {
            (_hash(text[:place]), not space and is_in_word(form[0]), token)
            for form in self._forms
            for space in ("", " ")
            for text in [f"{space}{form}".encode()]
            for place in range(len(text))
            for token in _completing(ordered, text[place:], is_in_word(form[-1]))
        }
        # A phrase may also lie inside one token, which is then never written.
        inside = whole_words(self._forms)
        for spelling, token in ordered:
            if any(
                x.start() or not is_in_word(x[0][0])
                for x in inside.finditer(spelling.decode(errors="replace"))
            ):
                rows.add((0, False, token))
        table = np.array(sorted(rows), np.uint64).reshape(-1, 3)
        return torch.from_numpy(table.view(np.int64).T.copy())


def _completing(ordered: list[tuple[bytes, int]], rest: bytes, ends_word: bool) -> Iterator[int]:
    """The tokens that start with `rest`, but for those that run on into a longer word."""
    later = (ordered[n] for n in range(bisect_left(ordered, (rest,)), len(ordered)))
    for spelling, token in takewhile(lambda each: each[0].startswith(rest), later):
        if not (ends_word and is_in_word(spelling[len(rest) :].decode(errors="replace")[:1])):
            yield token


def _hash(text: bytes) -> int:
    value = 0
    for byte in text:
        value = (value * _BASE + byte + 1) % _MODULUS
    return value


@lru_cache(8)
def bans_for(phrases: tuple[str, ...], tokenizer: Tokenizer, rows: int) -> BannedPhrases:
    ordinary = set(tokenizer.ordinary_ids.tolist())
    spellings = [x if n in ordinary else b"" for n, x in enumerate(tokenizer.spellings(rows))]
    return BannedPhrases(phrases, spellings)
