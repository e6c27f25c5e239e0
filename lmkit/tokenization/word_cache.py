"""Encodes a corpus several times as fast as the library, as most of its words have come before."""

import json
import re
from functools import cached_property, reduce
from operator import iconcat

import tokenizers

from lmkit.tokenization.tokenizer import Tokenizer

_MOST_WORDS, _LONGEST_WORD = 1 << 19, 32

# A word starts at a space with no white space on either side, and no ▁ after it, which is
# sentencepiece's own sign for a space.
_WORD = re.compile(r"(?s).[^ ]*+(?: (?:(?<=\s )|(?![^\s▁]))[^ ]*+)*+")
# The steps of GPT-2's, BERT's and lmkit's own tokenizers.
_STEPS_WITHIN_WORDS = (
    {"ByteLevel"},
    {"BertNormalizer", "BertPreTokenizer"},
    {"Sequence", "NFC", "Replace", "Strip", "Metaspace", "Split"},
)


def with_word_cache(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that gives the same ids. Its cache is bounded, and it uses one core."""
    kind = _CachingTokenizer if encodes_words_apart(tokenizer.backend) else Tokenizer
    source = tokenizer.source and with_word_cache(tokenizer.source)
    return kind(tokenizer.backend, tokenizer.roles, source, tokenizer.markers)


def encodes_words_apart(backend: tokenizers.Tokenizer) -> bool:
    """Whether a word's tokens are known not to depend on the words around it."""
    steps = (backend.normalizer, backend.pre_tokenizer)
    described = json.dumps([json.loads(step.__getstate__()) for step in steps if step])
    return (
        set(re.findall(r'"type": "(\w+)"', described)) in _STEPS_WITHIN_WORDS
        and not re.search(r'"(use_regex|split)": false|"prepend_scheme": "(?!always)', described)
        and not getattr(backend.model, "dropout", None)
        and all(token.special for token in backend.get_added_tokens_decoder().values())
    )


class _Words(dict[str, list[int]]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> list[int]:
        if len(word) > _LONGEST_WORD:
            return Tokenizer.encode(self._tokenizer, [word])[0]
        if len(self) >= _MOST_WORDS:
            self.clear()
        ids = self._tokenizer.backend.encode(word, add_special_tokens=False).ids
        return self.setdefault(word, ids)


class _CachingTokenizer(Tokenizer):
    @cached_property
    def _words(self) -> _Words:
        return _Words(self)

    def encode(self, texts: list[str]) -> list[list[int]]:
        ids_of = self._words.__getitem__
        return [reduce(iconcat, map(ids_of, _WORD.findall(text)), []) for text in texts]
