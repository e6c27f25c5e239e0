"""Divides examples into updates and batches. Any position in training can be reached by a seek."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from lmkit.data.sizes import Computed, ComputedSizes, Sizes, order_of


@dataclass(frozen=True)
class BatchSize:
    """The size of an update: `count` batches, each within both limits."""

    examples: int | None
    tokens: int | None
    count: int = 1
    micro_batch_tokens: int | None = None
    """If set, the update is divided afresh into micro-batches of about this size."""

    def typical_tokens(self, sizes: Sizes) -> float:
        """The tokens in an average update, over examples of these sizes."""
        by_examples = min(self.examples or len(sizes), len(sizes)) * float(sizes.mean())
        return self.count * min(by_examples, self.tokens or math.inf)

    def __str__(self) -> str:
        counts = {"example": self.examples, "token": self.tokens}
        limits = [f"{n:,} {unit}{'s' * (n > 1)}" for unit, n in counts.items() if n]
        return (f"{self.count} x " if self.count > 1 else "") + " or ".join(limits)


def _batch_end(sizes: Sizes, order: np.ndarray | Computed, start: int, limits: BatchSize) -> int:
    """Where the batch that begins at `start` ends. An oversized example goes alone."""
    end = min(len(order), start + (limits.examples or len(order)))
    if limits.tokens is None:
        return end
    # Each computed size is read from its own place on the disk.
    ahead = 2 * limits.tokens // sizes.max() + 1 if isinstance(sizes, ComputedSizes) else 256
    while True:
        stop = min(end, start + ahead)
        fitting = int(sizes[order[start:stop]].cumsum().searchsorted(limits.tokens, "right"))
        if start + fitting < stop or stop == end:
            return start + max(fitting, 1)
        ahead *= 4


def _batches(
    sizes: Sizes, order: np.ndarray | Computed, limits: BatchSize, start: int = 0
) -> Iterator[np.ndarray]:
    while start < len(order):
        end = _batch_end(sizes, order, start, limits)
        yield order[start:end]
        start = end


def by_length(sizes: Sizes, limits: BatchSize) -> list[np.ndarray]:
    """Batches for inference: longest first, so that a lack of memory shows at once."""
    sizes = sizes[:]
    return list(_batches(sizes, np.argsort(-sizes, kind="stable"), limits))


class Epoch:
    """One pass over the examples, in an order that the seed and the epoch's number decide."""

    def __init__(self, sizes: Sizes, limits: BatchSize, seed: int, number: int) -> None:
        self._sizes, self._limits = sizes, limits
        self._order = order_of(sizes, seed, number)

    def update_at(self, position: int, workers: int) -> list[np.ndarray]:
        """The micro-batches of the update that starts after `position` examples."""
        remaining = _batches(self._sizes, self._order, self._limits, position)
        batches = list(islice(remaining, self._limits.count))
        if self._limits.micro_batch_tokens is None:
            return batches
        examples = np.concatenate(batches)
        totals = self._sizes[examples].cumsum()
        parts = workers * math.ceil(totals[-1] / self._limits.micro_batch_tokens / workers)
        cuts = totals.searchsorted(totals[-1] * np.arange(1, parts) / parts, "right")
        return [part for part in np.split(examples, cuts) if len(part)]


def count_updates(
    sizes: Sizes, limits: BatchSize, seed: int, epochs: int, epoch: int = 1, position: int = 0
) -> int:
    """The number of updates from a position in one epoch to the end of the last.

    With computed sizes and a limit on tokens, it is an estimate.
    """
    if limits.tokens and isinstance(sizes, ComputedSizes):
        in_sample = len(list(_batches(sizes.sample, np.arange(len(sizes.sample)), limits)))
        left = max((epochs - epoch + 1) * len(sizes) - position, 0)
        return math.ceil(left * in_sample / len(sizes.sample) / limits.count)

    def batches(number: int, start: int) -> int:
        if limits.tokens is None:
            return math.ceil((len(sizes) - start) / (limits.examples or len(sizes)))
        return len(list(_batches(sizes, order_of(sizes, seed, number), limits, start)))

    numbers = range(epoch, epochs + 1)
    return sum(math.ceil(batches(n, position * (n == epoch)) / limits.count) for n in numbers)
