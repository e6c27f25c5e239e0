"""ROUGE F1, by rouge-score, with words of every script."""

import functools
import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import regex

from lmkit.metrics.base import Metric
from lmkit.options import option
from lmkit.registry import register_metric
from lmkit.tokenization.sentences import split_sentences

# In scripts without spaces, each character is a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(
    rf"(?V1)[{_UNSPACED}&&\p{{L}}]\p{{M}}*|[[\p{{L}}\p{{N}}]--{_UNSPACED}][\p{{M}}[[\p{{L}}\p{{N}}]--{_UNSPACED}]]*"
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
    Options = RougeOptions
    keys = ("rouge1", "rouge2", "rougeL", "rougeLsum")

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        # Imported here, as it loads all of nltk.
        from rouge_score import rouge_scorer, tokenizers

        theirs = tokenizers.DefaultTokenizer(self.options.stem)
        words = theirs if self.options.rouge_tokens == "ascii" else _Words(theirs)
        scorer = rouge_scorer.RougeScorer(self.keys, tokenizer=words)
        scores = [
            scorer.score_multi([_sentence_lines(gold) for gold in golds], _sentence_lines(output))
            for output, golds in zip(outputs, references, strict=True)
        ]
        return np.array([[score[key].fmeasure for key in self.keys] for score in scores])

    def notes(self) -> dict[str, str]:
        stem = "porter" if self.options.stem else "no"
        return {"rouge_settings": f"tokens:{self.options.rouge_tokens}|stem:{stem}"}


def _sentence_lines(text: str) -> str:
    """rougeLsum reads a sentence a line. Text that has line breaks keeps its own."""
    return text if "\n" in text else "\n".join(split_sentences(text))
