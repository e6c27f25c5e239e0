"""Cuts a stored corpus into the pieces of text that examples are made from."""

import numpy as np

from lmkit.data.store import Columns

# Greedy packing is serial within a run of sentences but parallel across runs, so a very long
# document is packed as several runs.
_SENTENCES_PER_RUN = 4096


class Corpus:
    """Token positions count through the whole split."""

    def __init__(self, columns: Columns) -> None:
        self.tokens: np.ndarray = columns["text"].values
        self.sentences: np.ndarray = columns["text"].offsets
        """Where each sentence starts, and where the last one ends."""
        openers = np.append(np.flatnonzero(columns["opens_document"]), len(self.sentences) - 1)
        self.documents: np.ndarray = np.unique(self.sentences[openers])
        """The same for documents."""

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
        first = self.sentences.searchsorted(self.documents)
        long_documents = np.flatnonzero(np.diff(first) > _SENTENCES_PER_RUN)
        runs = [
            self.sentences[first[number] : first[number + 1] : _SENTENCES_PER_RUN]
            for number in long_documents
        ]
        edges = np.unique(np.concatenate([self.documents, *runs]))
        starts, ends, found = edges[:-1], edges[1:], [edges]
        while len(starts):
            reach = starts + limit
            unfinished = reach < ends
            starts, ends, reach = starts[unfinished], ends[unfinished], reach[unfinished]
            whole = self.sentences[self.sentences.searchsorted(reach, "right") - 1]
            starts = np.where(whole > starts, whole, reach)
            found.append(starts)
        return np.sort(np.concatenate(found))


class Stream:
    """A corpus as one run of tokens, with a separator before each document and after the last."""

    def __init__(self, corpus: Corpus, separator: int) -> None:
        self._corpus, self._separator = corpus, separator
        self._separators = corpus.documents + np.arange(len(corpus.documents))

    def __len__(self) -> int:
        return int(self._separators[-1]) + 1

    def window(self, start: int, end: int) -> np.ndarray:
        end = min(end, len(self))
        before, through = self._separators.searchsorted([start, end])
        text = self._corpus.text(start - before, end - through)
        if before == through:
            return text
        return np.insert(
            text, self._corpus.documents[before:through] - (start - before), self._separator
        )
