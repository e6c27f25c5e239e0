"""Makes a classifier's probabilities mean what they say, and finds which labels can be trusted."""

import math

import numpy as np
import torch
from torch import Tensor

from lmkit.errors import LmkitError

_MOST_CANDIDATES = 100
"""Validation weighs so many labels of each row, so that its memory does not grow with theirs."""
_TEMPERATURES = np.geomspace(1 / 20, 20, 241)
_LEVELS = 200
_Z = 1.28
"""A precision has to hold with a confidence of 90%."""


def likeliest(logits: Tensor) -> Tensor:
    """(rows, 2, candidates): the highest logits, and their labels' numbers."""
    best, numbers = logits.float().topk(min(_MOST_CANDIDATES, logits.size(1)))
    return torch.stack([best, numbers.float()], 1)


def confidences(logits: np.ndarray, temperature: float) -> np.ndarray:
    """The probability of each row's first label, which is its likeliest."""
    return 1 / np.exp((logits - logits[:, :1]) / temperature).sum(1)


def fit_temperature(logits: np.ndarray, is_gold: np.ndarray) -> float:
    """The divisor of the logits that makes the gold labels likeliest (Guo et al., 2017).

    As in Platt's scaling, one more error is assumed than there was. Otherwise a small validation
    set with no errors would make the model certain of everything.
    """
    gaps, count = logits - logits[:, :1], len(logits)
    # A gold label that is not among the candidates counts as the last of them.
    gold = np.where(is_gold.any(1), (gaps * is_gold).sum(1), gaps[:, -1])
    rival = np.where(is_gold[:, 0], gaps[:, min(1, gaps.shape[1] - 1)], 0)
    mean = float((gold * (count + 1) + rival).mean()) / (count + 2)

    def loss(temperature: float) -> float:
        return -np.log(confidences(gaps, temperature)).mean() - mean / temperature

    low, high = 0, len(_TEMPERATURES) - 1
    while low < high:  # The loss has one valley.
        middle = (low + high) // 2
        is_falling = loss(_TEMPERATURES[middle + 1]) < loss(_TEMPERATURES[middle])
        low, high = (middle + 1, high) if is_falling else (low, middle)
    return float(_TEMPERATURES[low])


def precision_curve(confidence: np.ndarray, is_right: np.ndarray) -> list[list[float]]:
    """Rows of a least confidence, how many labels reach it, and how many of those are right."""
    order = np.argsort(-confidence, kind="stable")
    ranked, right = confidence[order], is_right[order].cumsum()
    places = np.unique(np.linspace(0, len(ranked) - 1, _LEVELS).round().astype(int))
    # Labels of equal confidence are given together.
    counts = np.unique((-ranked).searchsorted(-ranked[places], "right")).tolist()
    return [[float(ranked[n - 1]) * (n < len(ranked)), n, int(right[n - 1])] for n in counts]


def least_confidence(curve: list[list[float]], precision: float) -> float:
    """The lowest at which validation has shown this precision."""
    if not curve:
        raise LmkitError(
            "--min-precision needs a classifier that lmkit has trained with --valid or "
            "--valid-fraction, as it is measured there"
        )
    if shown := [least for least, given, right in curve if _lower_bound(right, given) >= precision]:
        return min(shown)
    needed, total = math.ceil(_Z**2 * precision / max(1 - precision, 1e-9)), int(curve[-1][1])
    most = math.floor(100 * max(_lower_bound(right, given) for _, given, right in curve)) / 100
    is_plausible = total < needed or any(right >= precision * given for _, given, right in curve)
    problem = (
        f"the validation set of {total:,} examples is too small to support it, which takes at "
        f"least {needed:,} confident labels with no error"
        if is_plausible
        else f"the model does not reach it on its {total:,} validation examples"
    )
    raise LmkitError(
        f"--min-precision {precision}: {problem}. The most that this set supports is {most}"
    )


def _lower_bound(right: float, given: float) -> float:
    """Wilson's, for a share."""
    spread = _Z * math.sqrt(right * (given - right) / given + _Z**2 / 4)
    return (right + _Z**2 / 2 - spread) / (given + _Z**2)
