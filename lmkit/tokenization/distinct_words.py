"""Encodes each distinct word of a long batch once. That is several times as fast as the library."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import iconcat

import tokenizers

Encode = Callable[[list[str]], list[list[int]]]

# A word runs up to a space that is between two others. ▁ is sentencepiece's own sign for a space.
_WORD = re.compile(r"(?s).[^ ]*+(?: (?:(?<=\s )|(?![^\s▁]))[^ ]*+)*+")
# The steps of GPT-2's, BERT's and lmkit's own tokenizers.
_STEPS_WITHIN_WORDS = (
    {"ByteLevel"},
    {"BertNormalizer", "BertPreTokenizer"},
    {"Sequence", "NFC", "Replace", "Strip", "Metaspace", "Split"},
)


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


def encode_by_words(batches: Iterable[list[str]], encode: Encode) -> Iterator[list[int]]:
    """The ids of each text. `encode` meets no word twice."""
    known: dict[str, list[int]] = {}
    for texts in batches:
        words = list(map(_WORD.findall, texts))
        new = list(set[str]().union(*words).difference(known))
        known.update(zip(new, encode(new), strict=True))
        yield from (reduce(iconcat, map(known.__getitem__, each), []) for each in words)
