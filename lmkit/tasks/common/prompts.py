"""Puts a model's prompt before texts that are stored as tokens."""

import numpy as np

from lmkit.data.store import Ragged
from lmkit.tokenization.tokenizer import Tokenizer

_AT_ONCE = 4096


def with_prompt(column: Ragged, prompt: str, tokenizer: Tokenizer) -> Ragged:
    """The tokens of the prompt and each text as one string, whose first word may merge with it."""
    if not prompt:
        return column
    (alone,), rows = tokenizer.encode([prompt]), []
    for start in range(0, len(column), _AT_ONCE):
        stored = [column[n].tolist() for n in range(start, min(start + _AT_ONCE, len(column)))]
        texts = [tokenizer.decode(ids, tokenizer.markers).strip() for ids in stored]
        again, prompted = (tokenizer.encode([x + text for text in texts]) for x in ("", prompt))
        # A text with unknown characters does not come back from its tokens.
        rows += [
            np.array(joint if back == ids else alone + ids, np.int32)
            for ids, back, joint in zip(stored, again, prompted, strict=True)
        ]
    return Ragged.of(rows, np.int32)
