"""Where a run stands. With the weights and the optimiser, this is all that resuming needs."""

from dataclasses import dataclass, field

from lmkit.checkpoints import upgrades
from lmkit.training.divergence import LossTrend

FIRST_LOSS_SCALE = 2.0**15


@dataclass
class LossMeter:
    """Each term's sum and count over some updates or a validation."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, sums: dict[str, float], counts: dict[str, float]) -> None:
        for name, count in counts.items():
            self.sums[name] = self.sums.get(name, 0.0) + sums[name]
            self.counts[name] = self.counts.get(name, 0.0) + count

    def means(self, weights: dict[str, float]) -> dict[str, float]:
        means = {name: self.sums[name] / count for name, count in self.counts.items() if count}
        loss = sum(weight * means.get(name, 0.0) for name, weight in weights.items())
        return {"loss": loss, **means} if means else {}


@dataclass(frozen=True)
class Best:
    """The validation of the model in checkpoint_best."""

    update: int
    phase: int
    score: float
    loss: float | None


@dataclass
class State:
    update: int = 0
    phase: int = 0
    epoch: int = 1
    position: int = 0
    """Examples of this epoch that have been used."""
    tokens: int = 0
    seconds: float = 0.0
    skipped: int = 0
    """Updates whose gradients were not finite."""
    failing: int = 0
    """The latest of those in a row, not counting the ones that a lower loss scale may cure."""
    loss_scale: float = FIRST_LOSS_SCALE
    steady: int = 0
    """Updates since the loss scale changed."""
    best: float | None = None
    stalled: int = 0
    """Validations since the best one."""
    recent: LossMeter = field(default_factory=LossMeter)
    """The losses since the last log line."""
    trend: LossTrend = field(default_factory=LossTrend)
    log_bytes: int = 0
    owes_validation: bool = False
    """A stop came before this update's validation had ended."""
    planned: dict[str, int] = field(default_factory=dict)
    """The run's length, by the options that gave it. An estimate must not move as a run resumes."""
    edition: int = upgrades.EDITION
