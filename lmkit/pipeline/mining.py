"""Finds hard negatives: documents that a model takes for a query's answer, and that are none."""

from collections.abc import Iterator
from itertools import pairwise

import regex

from lmkit.io.readers.column_names import folded
from lmkit.pipeline.retrieval import Embedder, Hit, Reranker
from lmkit.pipeline.search_index import Index
from lmkit.text.words import UNSPACED, WORD_CHARACTER

_MARGIN = 0.1
"""Of the gap between the positive's score and the last candidate's."""
_MOST_DOUBTED = 10
"""Where more documents than this beat the positive, the model is wrong, and not the labels."""
_SHARED_WORDS = 0.9


class Miner:
    """Passes over the documents that are likely to answer a query too, though no label says so.

    Those are near copies of its positives, and the best few if they score about as well as its
    positive does. With a `reranker`, its scores decide.
    """

    def __init__(
        self,
        pairs: list[tuple[str, str]],
        embedder: Embedder,
        index: Index,
        reranker: Reranker | None,
    ) -> None:
        """`pairs` are all the queries with their positives, as a query may have several."""
        self._embedder, self._index, self._reranker = embedder, index, reranker
        self._positives: dict[str, list[str]] = {}
        for query, positive in pairs:
            self._positives.setdefault(folded(query), []).append(positive)
        self.passed_over = 0

    def negatives(
        self, pairs: list[tuple[str, str]], count: int, depth: int
    ) -> Iterator[list[str]]:
        """For each pair, the best `count` among the query's first `depth` hits."""
        found = self._embedder.hits([query for query, _ in pairs], self._index, depth)
        scores = (self._reranker or self._embedder).scores(pairs)
        for (query, _), hits, score in zip(pairs, found, scores, strict=True):
            hits = self._reranker.reordered(query, hits) if self._reranker else hits
            yield self._chosen(hits, self._positives[folded(query)], score, count) if hits else []

    def _chosen(self, hits: list[Hit], positives: list[str], score: float, count: int) -> list[str]:
        ceiling = score - _MARGIN * max(score - hits[-1].score, 0)
        known, chosen = list(map(_bigrams, positives)), dict[str, None]()
        for rank, hit in enumerate(x for x in hits if x.passage.text not in positives):
            if len(chosen) == count:
                break
            is_doubted = rank < _MOST_DOUBTED and hit.score >= ceiling
            if is_doubted or any(_is_copy(_bigrams(hit.passage.text), each) for each in known):
                self.passed_over += 1
            else:
                chosen[hit.passage.text] = None
        return list(chosen)


def _is_copy(one: set[tuple[str, ...]], other: set[tuple[str, ...]]) -> bool:
    """One may also be a part of the other."""
    return len(one & other) >= _SHARED_WORDS * min(len(one), len(other))


def _bigrams(text: str) -> set[tuple[str, ...]]:
    words = regex.findall(rf"{WORD_CHARACTER}+|{UNSPACED}", folded(text))
    return set(pairwise(words)) or {tuple(words)}
