"""Encodes each distinct word once. Most of a text is words that have come before."""

import json
import re
from collections.abc import Callable
from functools import reduce
from itertools import chain
from operator import iconcat

import tokenizers

Encode = Callable[[list[str]], list[list[int]]]

_WORD = re.compile(r" ?[^ ]*(?: (?!\S)[^ ]*)*")
_MOST_WORDS = 1 << 19
# The steps of GPT-2's, BERT's and lmkit's own tokenizers, none of which looks past a word.
_LOCAL_STEPS = (
    {"ByteLevel"},
    {"BertNormalizer", "BertPreTokenizer"},
    {"Sequence", "NFC", "Replace", "Strip", "Metaspace", "Split"},
)
_PROBE = "It's the cat's  hat , of\n a 12 3 kind. \t é "


def _words(text: str) -> list[str]:
    """Each with the space before it."""
    if "▁" in text:
        # sentencepiece's own sign for a space acts differently at the start of a text.
        return [text]
    first, rest = text[:1], text[1:]
    if first in " \n" and rest.isprintable() and "  " not in text and not text.endswith(" "):
        # The usual sentence of a corpus, split several times as fast.
        return (first + rest.replace(" ", "\0 ")).split("\0")
    return _WORD.findall(text)


class WordCache:
    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._known: dict[str, list[int]] = {}

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        words = list(map(_words, texts))
        new = list(set(chain.from_iterable(words)) - self._known.keys())
        self._known.update(zip(new, self._encode(new), strict=True))
        ids_of = self._known.__getitem__
        return [reduce(iconcat, map(ids_of, each), []) for each in words]


def fastest_encoder(backend: tokenizers.Tokenizer) -> Encode:
    def plain(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    parts = [backend.normalizer, backend.pre_tokenizer]
    described = json.dumps([json.loads(part.__getstate__()) for part in parts if part])
    steps, cache = set(re.findall(r'"type": "(\w+)"', described)), WordCache(plain)
    is_local = (
        steps in _LOCAL_STEPS
        and '"use_regex": false' not in described
        and '"split": false' not in described
        and not getattr(backend.model, "dropout", None)
        and all(token.special for token in backend.get_added_tokens_decoder().values())
    )
    return cache if is_local and cache([_PROBE]) == plain([_PROBE]) else plain
