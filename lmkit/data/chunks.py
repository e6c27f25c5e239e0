"""Cuts a stored corpus into the pieces of text that examples are made from."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

import numpy as np

from lmkit.data.derived import derived
from lmkit.data.store import Columns

# Greedy packing is serial within a run of sentences but parallel across runs, so a very long
# document is packed as several runs.
_SENTENCES_PER_RUN = 4096
_AT_ONCE = 1 << 20


class Corpus:
    """A split's tokens with its sentence and document boundaries, as positions in the split."""

    def __init__(self, columns: Columns) -> None:
        self.tokens: np.ndarray = columns["text"].values
        self.sentences: np.ndarray = columns["text"].offsets
        """Where each sentence starts, and where the last one ends."""
        self._columns = columns
        self.documents = derived(columns, "documents", self._document_starts)
        """The same for documents."""

    def _document_starts(self) -> Iterator[np.ndarray]:
        opens, latest = self._columns["opens_document"], -1
        for first in range(0, len(opens), _AT_ONCE):
            openers = first + np.flatnonzero(opens[first : first + _AT_ONCE])
            # A document with no tokens starts where the next one does.
            starts = self.sentences[openers]
            starts = starts[(np.diff(starts, prepend=latest) > 0) & (starts < self.sentences[-1])]
            latest = starts[-1] if len(starts) else latest
            yield starts
        yield self.sentences[-1:]

    def text(self, start: int, end: int) -> np.ndarray:
        return self.tokens[start:end].astype(np.int64)

    def breaks(self, start: int, end: int) -> np.ndarray:
        """The sentence starts that lie strictly between two positions."""
        first, last = self.sentences.searchsorted([start + 1, end])
        return self.sentences[first:last]

    def document_at(self, position: int) -> tuple[int, int]:
        number = self.documents.searchsorted(position, "right")
        return int(self.documents[number - 1]), int(self.documents[number])

    def chunks(self, limit: int) -> np.ndarray:
        """Where each chunk starts, and the last one ends. Chunks cover every token once.

        A chunk is as many whole sentences of one document as fit in `limit` tokens. Only a sentence
        that is longer than that is cut.
        """
        return derived(self._columns, f"chunks{limit}", partial(self._chunk_starts, limit))

    def _chunk_starts(self, limit: int) -> Iterator[np.ndarray]:
        for documents in _stretches(self.documents, limit * _AT_ONCE):
            for edges in _stretches(self._run_edges(documents), limit * _AT_ONCE):
                yield self._packed(edges, limit)
        yield self.sentences[-1:]

    def _run_edges(self, documents: np.ndarray) -> np.ndarray:
        first = self.sentences.searchsorted(documents)
        runs = [
            self.sentences[first[number] : first[number + 1] : _SENTENCES_PER_RUN]
            for number in np.flatnonzero(np.diff(first) > _SENTENCES_PER_RUN)
        ]
        return np.unique(np.concatenate([documents, *runs])) if runs else documents

    def _packed(self, edges: np.ndarray, limit: int) -> np.ndarray:
        starts, ends, found = edges[:-1], edges[1:], [edges[:-1]]
        # A copy of this stretch is read in one sweep, and is then searched in the cache.
        first, last = self.sentences.searchsorted(edges[[0, -1]], "right")
        sentences = self.sentences[first - 1 : last].copy()
        while len(starts):
            reach = starts + limit
            unfinished = reach < ends
            starts, ends, reach = starts[unfinished], ends[unfinished], reach[unfinished]
            whole = sentences[sentences.searchsorted(reach, "right") - 1]
            starts = np.where(whole > starts, whole, reach)
            found.append(starts)
        return np.sort(np.concatenate(found))


def _stretches(edges: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
    """Runs of edges that span about so many tokens. Each starts with the last one's end."""
    while len(edges) > 1:
        last = max(edges[:_AT_ONCE].searchsorted(edges[0] + tokens) - 1, 1)
        yield edges[: last + 1]
        edges = edges[last:]


class Stream:
    """A corpus as one run of tokens, with a separator before each document and after the last."""

    def __init__(self, corpus: Corpus, separator: int) -> None:
        self._corpus, self._separator = corpus, separator

    def __len__(self) -> int:
        return int(self._corpus.documents[-1]) + len(self._corpus.documents)

    def _separators_before(self, position: int) -> int:
        documents = self._corpus.documents
        return bisect_left(range(len(documents)), position, key=lambda n: documents[n] + n)

    def window(self, start: int, end: int) -> np.ndarray:
        end = min(end, len(self))
        before, through = map(self._separators_before, (start, end))
        text = self._corpus.text(start - before, end - through)
        if before == through:
            return text
        places = self._corpus.documents[before:through] - (start - before)
        return np.insert(text, places, self._separator)
