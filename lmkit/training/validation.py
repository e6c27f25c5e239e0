"""What is measured on the validation set, and which figure chooses the best checkpoint."""

import math
from dataclasses import dataclass

from lmkit import progress
from lmkit.criteria.base import Loss
from lmkit.data.examples import Examples
from lmkit.data.store import Columns
from lmkit.errors import unknown
from lmkit.inference.engine import Engine
from lmkit.metrics.base import Metric, make_metric
from lmkit.models.bundle import Loader
from lmkit.options import UserOptions
from lmkit.registry import metrics
from lmkit.tasks.roles import Trainable


@dataclass(frozen=True)
class Validation:
    columns: Columns
    phases: list[Examples]
    metrics: list[Metric]
    best_by: str

    def scores(self, task: Trainable, engine: Engine) -> dict[str, float]:
        with progress.quiet():
            outputs = task.outputs(self.columns, engine)
        return {key: value for metric in self.metrics for key, value in metric(*outputs).items()}

    def improves(self, value: float, best: float | None) -> bool:
        sign = -1 if self.best_by.endswith("loss") else 1
        return math.isfinite(value) and (best is None or sign * value > sign * best)

    def is_clear_gain(self, value: float, best: float) -> bool:
        """Over a point of a score and more than one example's worth, or a twentieth of a loss."""
        if self.best_by.endswith("loss"):
            return value < 0.95 * best
        return value - best > max(1, 150 / len(self.phases[0]))


def plan_validation(
    task: Trainable,
    criterion: Loss,
    columns: Columns,
    wanted: str | None,
    given: UserOptions,
    load: Loader,
) -> Validation:
    """`wanted` names a loss, a score, or a metric for its main score."""
    phases = [task.examples(columns, phase) for phase in range(len(task.phases))]
    losses = ["loss", *criterion.counts(phases[0].smallest())]
    taken = list(task.validation_metrics())
    compared = metrics[taken[0]].compares if taken else task.compares
    fitting = [name for name, kind in metrics.entries().items() if kind.compares == compared]
    makers = {key: name for name in [*fitting, *taken[::-1]] for key in metrics[name].keys}

    best_by = wanted or (taken[0] if taken else "loss")
    if best_by in fitting:
        best_by = metrics[best_by].main or metrics[best_by].keys[0]
    if best_by in makers:
        taken.append(makers[best_by])
    elif best_by not in losses:
        raise unknown("--best-checkpoint-metric", best_by, [*losses, *makers])
    made = [make_metric(metrics[name], given, load) for name in dict.fromkeys(taken)]
    return Validation(columns, phases, made, best_by)
