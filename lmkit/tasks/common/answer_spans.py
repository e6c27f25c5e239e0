"""Windows over a long context, and the best answer spans across them, as in BERT's SQuAD code."""

from dataclasses import dataclass

import numpy as np

_CANDIDATES = 20


@dataclass(frozen=True)
class Window:
    start: int
    """Its first token's place in the context."""
    logits: np.ndarray
    """(tokens of the context, 2): for starting and for ending the answer."""


def window_count(lengths: np.ndarray, room: np.ndarray, stride: int) -> np.ndarray:
    """Starts advance by the stride until a window reaches the end."""
    return 1 + -(-np.maximum(lengths - room, 0) // stride)


def ranked_spans(windows: list[Window], longest: int) -> list[tuple[float, int, int]]:
    """Each span's score, first token and last token, best first."""
    homes = _max_context(windows)
    spans: list[tuple[float, int, int]] = []
    for number, window in enumerate(windows):
        starts, ends = np.argsort(-window.logits, axis=0, kind="stable")[:_CANDIDATES].T
        starts = starts[homes[window.start + starts] == number]
        sizes = ends - starts[:, None]
        rows, columns = np.nonzero((sizes >= 0) & (sizes < longest))
        first, last = starts[rows], ends[columns]
        scores = window.logits[first, 0] + window.logits[last, 1]
        first, last = window.start + first, window.start + last
        spans += zip(scores.tolist(), first.tolist(), last.tolist(), strict=True)
    return sorted(spans, key=lambda span: -span[0])


def _max_context(windows: list[Window]) -> np.ndarray:
    """For each token, the window in which it has the most text on its poorer side."""
    size = windows[-1].start + len(windows[-1].logits)
    best, homes = np.full(size, -1.0), np.zeros(size, int)
    for number, window in enumerate(windows):
        places = np.arange(len(window.logits))
        scores = np.minimum(places, places[::-1]) + 0.01 * len(places)
        better = window.start + places[scores > best[window.start + places]]
        best[better], homes[better] = scores[better - window.start], number
    return homes


def best_threshold(margins: np.ndarray, if_answered: np.ndarray, if_silent: np.ndarray) -> float:
    """The threshold with the highest total score. A question is answered when its margin, the
    null score less the best span's, is not above it."""
    order = np.argsort(margins, kind="stable")
    gains = np.concatenate([[0], np.cumsum((if_answered - if_silent)[order])])
    edges = np.concatenate([[margins.min() - 2], margins[order], [margins.max() + 2]])
    # No threshold can part two equal margins.
    gains[edges[:-1] == edges[1:]] = -np.inf
    middles = (edges[:-1] + edges[1:]) / 2
    return float(min(middles[gains == gains.max()], key=abs))


def log_totals(windows: list[Window]) -> np.ndarray:
    """For starts and for ends: the logarithm of a softmax's divisor, with each token in it once."""
    homes = _max_context(windows)
    own = [x.logits[homes[x.start :][: len(x.logits)] == n] for n, x in enumerate(windows)]
    return np.logaddexp.reduce(np.concatenate(own), initial=-np.inf, dtype=float)
