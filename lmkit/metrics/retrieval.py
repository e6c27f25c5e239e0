"""Metrics for ranked documents, as trec_eval defines them."""

import math
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.metrics.base import Metric
from lmkit.progress import log
from lmkit.registry import register_metric


def _discounted(gains: list[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:10], 1))


@register_metric("retrieval")
class Retrieval(Metric):
    """nDCG, MRR and recall of each query's ranking."""

    compares = "hits"
    keys = ("ndcg@10", "mrr@10", "recall@10", "recall@100")
    _is_shallow = False
    """A search has stopped before 100 hits and missed something, so its recall@100 is unknown."""

    def statistics(self, outputs: list[Any], references: list[list[Any]]) -> np.ndarray:
        if not any(outputs):
            raise LmkitError("no query with hits has judgements; check that their ids agree")
        rows = super().statistics(outputs, references)
        if rows[:, -1].min() < 1 and (most := max(len(hits or ()) for hits in outputs)) < 100:
            self._is_shallow |= most >= 10
            if most < 10:
                log.warning("the scores are of only %d hits a query; see --top-k", most)
        return rows

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        scores = super().summarise(statistics)
        del scores["recall@100" if self._is_shallow else "recall@10"]
        return scores

    def row(self, output: list[str] | None, golds: list[dict[str, float]]) -> list[float]:
        relevant = {document: grade for document, grade in golds[0].items() if grade > 0}
        # As in BEIR, where some corpora hold their queries.
        itself = getattr(output, "query_id", None)
        ranked = (x for x in dict.fromkeys(output or ()) if x != itself or x in relevant)
        gains = [relevant.get(document, 0) for document in ranked]
        if not any(gains):
            return [0] * len(self.keys)
        first = next(rank for rank, gain in enumerate(gains, 1) if gain)
        ideal = _discounted(sorted(relevant.values(), reverse=True))
        return [
            _discounted(gains) / ideal,
            (first <= 10) / first,
            *(sum(map(bool, gains[:depth])) / len(relevant) for depth in (10, 100)),
        ]
