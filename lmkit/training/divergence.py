"""Tells a loss that has blown up from one that is only noisy."""

from dataclasses import dataclass

_UPDATES_IN_THE_MEAN = 20
_FEWEST_UPDATES = 5


@dataclass
class LossTrend:
    """The running mean of the training loss, and how high it may go before it counts as diverged.

    The limit is set when a checkpoint is saved, as only then is there anything to protect.
    """

    count: int = 0
    latest: float = 0.0
    mean: float = 0.0
    noise: float = 0.0
    """The usual change from one update's loss to the next one's."""
    limit: float | None = None
    updates_above: int = 0
    """The latest updates in a row after which the mean was above the limit."""

    def add(self, loss: float) -> None:
        self.count += 1
        self.mean += (loss - self.mean) / min(self.count, _UPDATES_IN_THE_MEAN)
        if self.count > 1:
            change = abs(loss - self.latest)
            self.noise += (change - self.noise) / min(self.count - 1, _UPDATES_IN_THE_MEAN)
        is_above = self.limit is not None and self.mean > self.limit
        self.latest, self.updates_above = loss, (self.updates_above + 1) * is_above

    def note_checkpoint(self) -> None:
        if self.count >= _FEWEST_UPDATES:
            limit = self.mean + max(1, abs(self.mean) / 4, 4 * self.noise)
            self.limit = limit if self.limit is None else min(self.limit, limit)
