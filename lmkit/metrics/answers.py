"""Word overlap between short answers: SQuAD's and ConvAI2's."""

import re
import string
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
import regex

from lmkit.metrics.base import Metric, f_score
from lmkit.registry import register_metric
from lmkit.text.words import UNSPACED, is_mostly_unspaced

_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_DELETED = str.maketrans("", "", string.punctuation)
_SPACED = str.maketrans(string.punctuation, " " * len(string.punctuation))


def _words(text: str, punctuation: dict, by_character: bool) -> list[str]:
    if by_character:  # As MLQA's scorer does for Chinese.
        text = regex.sub(UNSPACED, r" \g<0> ", regex.sub(r"\p{P}", "", text))
    return _ARTICLE.sub(" ", text.lower().translate(punctuation)).split()


def _overlap(output: list[str], gold: list[str]) -> float:
    return f_score((Counter(output) & Counter(gold)).total(), len(output), len(gold))


@register_metric("squad")
class Squad(Metric):
    """SQuAD's exact match and F1.

    A question with no references is unanswerable. An output of None is missing, and scores 0.
    """

    compares = "answer"
    keys = ("exact_match", "f1")
    main = "f1"

    def statistics(self, outputs: list[Any], references: list[list[str]]) -> np.ndarray:
        # The scripts for 1.1 and 2.0 differ on answers that normalise to nothing.
        second_version = not all(references)
        by_character = is_mostly_unspaced(" ".join(chain(*references)))
        rows = np.zeros((len(outputs), 2))
        for row, output, answers in zip(rows, outputs, references, strict=True):
            if output is None:
                continue
            words = _words(output, _DELETED, by_character)
            golds = [_words(answer, _DELETED, by_character) for answer in answers]
            if second_version:
                golds = [gold for gold in golds if gold] or [[]]
            row[0] = words in golds
            is_silent = second_version and not words
            row[1] = row[0] if is_silent else max(_overlap(words, gold) for gold in golds)
        return rows


@register_metric("unigram-f1")
class UnigramF1(Metric):
    """ConvAI2's F1 over words, against the closest reference."""

    keys = ("unigram_f1",)

    def row(self, output: str, golds: list[str]) -> list[float]:
        by_character = is_mostly_unspaced(" ".join(golds))
        words, *others = (_words(text, _SPACED, by_character) for text in (output, *golds))
        return [max(_overlap(words, gold) for gold in others)]
