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
    keys = ("ndcg@10", "mrr@10", "recall@100")

    def statistics(self, outputs: list[Any], references: list[list[Any]]) -> np.ndarray:
        if not any(outputs):
            raise LmkitError("no query with hits has judgements; check that their ids agree")
        if (most := max(len(hits or ()) for hits in outputs)) < 100:
            log.warning("recall@100 is taken of %d hits a query; search with --top-k 100", most)
        return super().statistics(outputs, references)

    def row(self, output: list[str] | None, golds: list[dict[str, float]]) -> list[float]:
        relevant = {document: grade for document, grade in golds[0].items() if grade > 0}
        # As in BEIR, where some corpora hold their queries.
        itself = getattr(output, "query_id", None)
        ranked = (x for x in dict.fromkeys(output or ()) if x != itself or x in relevant)
        gains = [relevant.get(document, 0) for document in ranked]
        if not any(gains):
            return [0, 0, 0]
        first = next(rank for rank, gain in enumerate(gains, 1) if gain)
        ideal = _discounted(sorted(relevant.values(), reverse=True))
        return [
            _discounted(gains) / ideal,
            (first <= 10) / first,
            sum(map(bool, gains[:100])) / len(relevant),
        ]
