"""ROUGE F1 as rouge-score has it, with words of every script."""

import functools
import unicodedata
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
import regex

from lmkit.errors import LmkitError
from lmkit.metrics.base import Metric, f_score
from lmkit.metrics.subsequences import common_length, common_words
from lmkit.options import option
from lmkit.registry import register_metric
from lmkit.text.sentences import split_sentences
from lmkit.text.words import UNSPACED

MAX_WORDS = 20_000
"""In one text. The time for ROUGE-L grows with the product of the two lengths."""
# In scripts without spaces, each character is a word.
_WORD = regex.compile(
    rf"(?V1)[{UNSPACED}&&\p{{L}}]\p{{M}}*|[[\p{{L}}\p{{N}}]--{UNSPACED}][\p{{M}}[[\p{{L}}\p{{N}}]--{UNSPACED}]]*"
)


@dataclass(frozen=True)
class RougeOptions:
    """ROUGE"""

    rouge_tokens: Literal["unicode", "ascii"] = option(
        "unicode", "ascii is rouge-score's own way, which drops all but a-z and 0-9."
    )
    stem: bool = option(True, "Apply Porter's stemmer to English words, as the papers do.")


class _Words:
    """rouge-score's tokens on ASCII text, and whole words elsewhere."""

    def __init__(self, theirs: Any) -> None:
        self._stemmed = functools.cache(theirs.tokenize)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(unicodedata.normalize("NFC", text).lower())
        return [
            each for word in words for each in (self._stemmed(word) if word.isascii() else [word])
        ]


@register_metric("rouge")
class Rouge(Metric):
    """ROUGE-1, ROUGE-2, ROUGE-L and ROUGE-Lsum, as F1."""

    Options = RougeOptions
    keys = ("rouge1", "rouge2", "rougeL", "rougeLsum")

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        # Imported here, as it loads all of nltk.
        from rouge_score import rouge_scorer, tokenizers

        theirs = tokenizers.DefaultTokenizer(self.options.stem)
        words = theirs if self.options.rouge_tokens == "ascii" else _Words(theirs)
        scorer, rows = rouge_scorer.RougeScorer(self.keys[:2], tokenizer=words), []
        for number, (output, golds) in enumerate(zip(outputs, references, strict=True), 1):
            ours, *others = texts = [_sentences(text, words) for text in (output, *golds)]
            if (size := max(sum(map(len, each)) for each in texts)) > MAX_WORDS:
                limit = f"ROUGE takes at most {MAX_WORDS:,} words in a text"
                raise LmkitError(f"{limit}, but record {number} has {size:,}")
            ngrams = scorer.score_multi(golds, output).values()
            whole = max(
                _f_score(common_length([*chain(*x)], [*chain(*ours)]), x, ours) for x in others
            )
            by_sentence = max(_f_score(common_words(gold, ours), gold, ours) for gold in others)
            rows.append([*(score.fmeasure for score in ngrams), whole, by_sentence])
        return np.array(rows)

    def notes(self) -> dict[str, str]:
        stem = "porter" if self.options.stem else "no"
        return {"rouge_settings": f"tokens:{self.options.rouge_tokens}|stem:{stem}"}


def _sentences(text: str, words: Any) -> list[list[str]]:
    """Text that has line breaks has a sentence a line."""
    return list(map(words.tokenize, text.split("\n") if "\n" in text else split_sentences(text)))


def _f_score(common: int, gold: list[list[str]], output: list[list[str]]) -> float:
    return f_score(common, sum(map(len, output)), sum(map(len, gold)))
