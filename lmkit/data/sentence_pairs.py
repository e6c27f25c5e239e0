"""BERT's pairs of text spans. Label 0 is a true continuation; 1 is random, or swapped."""

import numpy as np
from numpy.random import Generator

from lmkit.data.chunks import Corpus

_TRIES = 40

Span = tuple[int, int]


def shorten(corpus: Corpus, start: int, end: int, limit: int, rng: Generator) -> int:
    """The end of the first sentence that reaches a length drawn evenly up to the limit."""
    wanted = min(start + int(rng.integers(2, limit + 1)), end)
    return min(int(corpus.sentences[corpus.sentences.searchsorted(wanted)]), end)


def draw_pair(
    corpus: Corpus, start: int, end: int, room: int, kind: str, rng: Generator
) -> tuple[Span, Span, int]:
    """Two spans of at most `room` tokens together, from the chunk between two positions.

    BERT's code calls every one-sentence chunk random. Cutting that sentence keeps labels balanced.
    """
    breaks = corpus.breaks(start, end)
    if len(breaks):
        cut = int(breaks[int(rng.random() * len(breaks))])
    else:
        cut = int(rng.integers(start + 1, max(end, start + 2)))
    first, second = (start, cut), (cut, end)
    if rng.random() < 0.5:
        return first, second, 0
    if kind == "sop":
        return (second, first, 1) if cut < end else (first, second, 0)
    sentence = _sentence_elsewhere(corpus, start, end, rng)
    if sentence is None:
        return first, second, 0
    if len(breaks):
        return first, _sentences_from(corpus, sentence, end - cut, room - (cut - start)), 1
    # The true half starts inside a sentence, so the random one must too, or that would tell.
    stop = int(corpus.sentences[sentence + 1])
    return first, (max(stop - max(end - cut, 1), corpus.document_at(stop - 1)[0]), stop), 1


def _sentence_elsewhere(corpus: Corpus, start: int, end: int, rng: Generator) -> int | None:
    """A sentence of another document; failing that, one that is well away from the chunk."""
    sentences, size = corpus.sentences, end - start
    draws = rng.random(_TRIES).tolist()
    for low, high in (corpus.document_at(start), (start - size, end + size), (start, end)):
        for draw in draws:
            number = int(draw * (len(sentences) - 1))
            first, last = sentences[number : number + 2].tolist()
            if first < last and (last <= low or first >= high):
                return number
    return None


def _sentences_from(corpus: Corpus, sentence: int, wanted: int, room: int) -> Span:
    """Whole sentences, as near to the true continuation's length as there is room for."""
    start = int(corpus.sentences[sentence])
    reach = min(start + room, corpus.document_at(start)[1])
    ends = corpus.breaks(start, reach + 1)
    return start, int(ends[np.abs(ends - start - wanted).argmin()]) if len(ends) else reach
