"""Puts a prompt or a prefix before texts that are stored as tokens."""

import numpy as np

from lmkit.data.examples import joined
from lmkit.data.store import Ragged
from lmkit.tokenization.tokenizer import Tokenizer

_AT_ONCE = 4096
_FIRST_WORDS = 64
"""Tokens. A prompt can change only how a text's first word is divided."""


def with_prompt(column: Ragged, prompt: str, tokenizer: Tokenizer) -> Ragged:
    if not prompt:
        return column
    rows = []
    for start in range(0, len(column), _AT_ONCE):
        stored = [column[n] for n in range(start, min(start + _AT_ONCE, len(column)))]
        rows += prompted(stored, prompt, tokenizer)
    return Ragged.of(rows, np.int32)


def prompted(texts: list[np.ndarray], prompt: str, tokenizer: Tokenizer) -> list[np.ndarray]:
    """The tokens of the prompt and each text as one string, whose first word may merge with it."""
    if not prompt:
        return texts
    (alone,), heads = tokenizer.encode([prompt]), [x[:_FIRST_WORDS].tolist() for x in texts]
    words = [tokenizer.decode(ids, tokenizer.markers).lstrip() for ids in heads]
    again, joint = (tokenizer.encode([x + text for text in words]) for x in ("", prompt))
    # A text with unknown characters does not come back from its tokens.
    return [
        joined(both if back == head else alone + head, ids[_FIRST_WORDS:])
        for ids, head, back, both in zip(texts, heads, again, joint, strict=True)
    ]


def prompt_length(prompt: str, tokenizer: Tokenizer) -> int:
    """Its tokens before a text. A space at its end belongs to the text's first word."""
    return len(tokenizer.encode([prompt.rstrip()])[0]) if prompt else 0
