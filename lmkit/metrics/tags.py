"""Metrics for tagging."""

from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.readers.tag_schemes import entities
from lmkit.metrics.base import Metric, f_score
from lmkit.registry import register_metric


@register_metric("entity-f1")
class EntityF1(Metric):
    """Precision, recall and F1 of whole entities, as conlleval takes them."""

    compares = "tags"
    keys = ("precision", "recall", "f1")
    main = "f1"

    def statistics(self, outputs: list[Any], references: list[list[Any]]) -> np.ndarray:
        if all(tag.isdecimal() for gold, *_ in references for tag in gold):
            raise LmkitError(
                "the tags are numbers, which do not show where entities are; save their names, "
                "name the --dataset, or use --metric tag-accuracy"
            )
        return super().statistics(outputs, references)

    def row(self, output: list[str], golds: list[list[str]]) -> list[float]:
        found, gold = entities(output), entities(golds[0])
        return [len(found & gold), len(found), len(gold)]

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        right, found, gold = statistics.sum(0).tolist()
        scores = right / max(found, 1), right / max(gold, 1), f_score(right, found, gold)
        return {key: 100 * score for key, score in zip(self.keys, scores, strict=True)}


@register_metric("tag-accuracy")
class TagAccuracy(Metric):
    """The share of words that have the right tag."""

    compares = "tags"
    keys = ("accuracy",)

    def row(self, output: list[str], golds: list[list[str]]) -> list[float]:
        return [sum(tag == gold for tag, gold in zip(output, golds[0], strict=True)), len(output)]

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        right, words = statistics.sum(0).tolist()
        return {"accuracy": 100 * right / max(words, 1)}
