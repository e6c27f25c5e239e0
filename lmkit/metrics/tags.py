"""Metrics for tagging."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.readers.tag_schemes import split_tag
from lmkit.metrics.base import Metric, f_score
from lmkit.registry import register_metric


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, start and end, by conlleval's rules."""
    found, open_type, start = set(), None, 0
    for place, tag in enumerate([*tags, "O"]):
        mark, kind = split_tag(tag)
        if open_type is not None and not (mark in "IE" and kind == open_type):
            found.add((open_type, start, place))
            open_type = None
        if mark != "O" and open_type is None:
            open_type, start = kind, place
        if mark in "ES":
            found.add((kind, start, place + 1))
            open_type = None
    return found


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
