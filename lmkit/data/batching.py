"""Which examples make up each update. Any position in training can be reached by a seek."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BatchSize:
    """An update is `count` batches, each within both limits."""

    examples: int | None
    tokens: int | None
    count: int = 1
    fitting_tokens: int | None = None
    """If set, the update is divided afresh into micro-batches of about this size."""

    def typical_tokens(self, sizes: np.ndarray) -> float:
        """Of an update, over examples of these sizes."""
        by_examples = min(self.examples or len(sizes), len(sizes)) * float(sizes.mean())
        return self.count * min(by_examples, self.tokens or math.inf)

    def __str__(self) -> str:
        counts = {"examples": self.examples, "tokens": self.tokens}
        limits = [f"{count:,} {unit}" for unit, count in counts.items() if count]
        return (f"{self.count} x " if self.count > 1 else "") + " or ".join(limits)


def batch_end(sizes: np.ndarray, order: np.ndarray, start: int, limits: BatchSize) -> int:
    """Where the batch that begins at `start` ends. An oversized example goes alone."""
    end = min(len(order), start + (limits.examples or len(order)))
    if limits.tokens is None:
        return end
    ahead = 256
    while True:
        stop = min(end, start + ahead)
        fitting = int(sizes[order[start:stop]].cumsum().searchsorted(limits.tokens, "right"))
        if start + fitting < stop or stop == end:
            return start + max(fitting, 1)
        ahead *= 4


def batches_of(sizes: np.ndarray, order: np.ndarray, limits: BatchSize) -> list[np.ndarray]:
    batches, start = [], 0
    while start < len(order):
        end = batch_end(sizes, order, start, limits)
        batches.append(order[start:end])
        start = end
    return batches


def by_length(sizes: np.ndarray, limits: BatchSize) -> list[np.ndarray]:
    """Batches for inference: longest first, so that a lack of memory shows at once."""
    return batches_of(sizes, np.argsort(-sizes, kind="stable"), limits)


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # The last entry keeps this generator apart from those of the epoch's examples.
    return np.random.default_rng([seed, epoch, 0, 1]).permutation(count)


class Epoch:
    """One pass over the examples, in an order that the seed and the epoch's number decide."""

    def __init__(self, sizes: np.ndarray, limits: BatchSize, seed: int, number: int) -> None:
        self._sizes, self._limits = sizes, limits
        self._order = shuffled(len(sizes), seed, number)

    def update_at(self, position: int, workers: int) -> list[np.ndarray]:
        """The micro-batches of the update that starts after `position` examples."""
        batches: list[np.ndarray] = []
        while len(batches) < self._limits.count and position < len(self._order):
            end = batch_end(self._sizes, self._order, position, self._limits)
            batches.append(self._order[position:end])
            position = end
        if self._limits.fitting_tokens is None:
            return batches
        examples = np.concatenate(batches)
        totals = self._sizes[examples].cumsum()
        parts = workers * math.ceil(totals[-1] / self._limits.fitting_tokens / workers)
        cuts = totals.searchsorted(totals[-1] * np.arange(1, parts) / parts, "right")
        return [part for part in np.split(examples, cuts) if len(part)]


def count_updates(
    sizes: np.ndarray, limits: BatchSize, seed: int, epochs: int, epoch: int = 1, position: int = 0
) -> int:
    """From a position in one epoch to the end of the last."""

    def batches(number: int, start: int) -> int:
        if limits.tokens is None:
            return math.ceil((len(sizes) - start) / (limits.examples or len(sizes)))
        return len(batches_of(sizes, shuffled(len(sizes), seed, number)[start:], limits))

    numbers = range(epoch, epochs + 1)
    return sum(math.ceil(batches(n, position * (n == epoch)) / limits.count) for n in numbers)
