"""What is measured on the validation set, and which figure chooses the best checkpoint."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from lmkit import progress
from lmkit.criteria.base import Criterion
from lmkit.data.examples import Examples
from lmkit.data.mixture import Mixture
from lmkit.data.store import Columns, DataFolder
from lmkit.engine.caller import Caller
from lmkit.errors import unknown
from lmkit.io.readers.datasets import dataset_of
from lmkit.metrics.base import Metric, is_better_lower
from lmkit.pipeline.loaded_model import LoadedModel, make_metric
from lmkit.progress import log
from lmkit.registry import metrics
from lmkit.runtime.distributed import Workers
from lmkit.runtime.signals import Abandoned, StopRequest
from lmkit.tasks.base import Task
from lmkit.tasks.generative import GenerativeTask
from lmkit.tasks.pretraining.base import phase_ends
from lmkit.training.config import TrainConfig
from lmkit.training.controls import LossControls, Measure, trivial_outputs, usual_remedy
from lmkit.training.state import Best


class Part(NamedTuple):
    """One data folder's share of a validation."""

    weight: float
    phases: list[Examples]
    controls: LossControls

    def losses(self, phase: int, measure: Measure) -> dict[str, float]:
        losses = measure(self.phases[phase])
        return losses | self.controls.beside(losses, measure)


@dataclass(frozen=True)
class Validation:
    columns: Columns
    parts: dict[str, Part]
    """A lone data folder has no name."""
    metrics: list[Metric]
    best_by: str
    remedy: str
    """The advice to give if the model turns out no better than its control."""

    @property
    def size(self) -> int:
        return min(len(part.phases[0]) for part in self.parts.values())

    def losses(self, phase: int, measure: Measure) -> dict[str, float]:
        """For a mixture, their weighted means, and each folder's own loss."""
        found = {name: part.losses(phase, measure) for name, part in self.parts.items()}
        if "" in found:
            return found[""]
        weights = [part.weight for part in self.parts.values()]
        first, *others = each = list(found.values())
        shared = [name for name in first if all(name in other for other in others)]
        means = {name: fmean([x[name] for x in each], weights) for name in shared}
        return means | {f"{name}/loss": figures["loss"] for name, figures in found.items()}

    def scores(self, model: LoadedModel) -> dict[str, float]:
        with progress.quiet():
            outputs, references = self._outputs(model)
            scores = {k: x for each in self.metrics for k, x in each(outputs, references).items()}
            return scores | self._control_score(references)

    def _outputs(self, model: LoadedModel) -> tuple[list[Any], list[list[Any]]]:
        if not isinstance(model.task, GenerativeTask):
            return model.task.outputs(self.columns, model.engine)
        sources = self.columns["source"]
        inputs = (sources[number] for number in range(len(sources)))
        found = model.generation(inputs, model.generation_config({})).run()
        return [best.text for best, *_ in found], model.task.references(self.columns)

    def _control_score(self, references: list[list[Any]]) -> dict[str, float]:
        """Of the score that chooses the best checkpoint, or else of the first."""
        metric = next((x for x in self.metrics[::-1] if self.best_by in x.keys), self.metrics[0])
        key = self.best_by if self.best_by in metric.keys else _main_score(type(metric))
        if not (trivial := trivial_outputs(self.metrics[0].compares, references)):
            return {}
        name, outputs = trivial
        return {f"{name}_{key}": metric(outputs, references)[key]}

    @property
    def _sign(self) -> int:
        return -1 if is_better_lower(self.best_by) else 1

    def improves(self, value: float, best: float | None) -> bool:
        return math.isfinite(value) and (best is None or self._sign * value > self._sign * best)

    def rank(self, best: Best) -> tuple[float, ...]:
        """A later phase wins, as its losses are of other lengths. The lower loss breaks a tie."""
        return best.phase, self._sign * best.score, -math.inf if best.loss is None else -best.loss

    def is_clear_gain(self, value: float, best: float) -> bool:
        """Over a point of a score and more than one example's worth, or a twentieth of a loss."""
        if self.best_by.endswith("loss"):
            return value < 0.95 * best
        return self._sign * (value - best) > max(1, 150 / self.size)


class AllWorkers(Caller):
    """Validation as an engine's caller: the workers divide its batches, and a signal ends it."""

    shards_work = True

    def __init__(self, workers: Workers, stop: StopRequest) -> None:
        self._workers, self._stop = workers, stop

    def map(self, work: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        results = self._workers.map_stream(lambda x: None if self._stop.signal else work(x), items)
        for _, result in results:
            if result is None:
                raise Abandoned
            yield result


def _main_score(metric: type[Metric]) -> str:
    return metric.main or metric.keys[0]


def plan_validation(
    config: TrainConfig, task: Task, criterion: Criterion, data: DataFolder
) -> Validation:
    """--best-checkpoint-metric may name a loss, a score, or a metric for its main score."""
    parts = {}
    for name, (weight, folder) in (
        data.parts if isinstance(data, Mixture) else {"": (1.0, data)}
    ).items():
        if "valid" not in folder.splits:
            log.warning("%s has no validation text, and so no part in the validation loss", name)
            continue
        columns = folder.open("valid")
        phases = [task.examples(columns, n) for n in range(len(phase_ends(task)))]
        parts[name] = Part(weight, phases, LossControls(task, folder, columns, phases[0]))
    losses = ["loss", *criterion.counts(phases[0].smallest()), *(f"{x}/loss" for x in parts if x)]
    taken = list(dataset_of(task.bundle.metadata.dataset).metrics_for(task.name) or task.metrics)
    compared = metrics[taken[0]].compares if taken else task.compares
    fitting = [
        x
        for x, kind in metrics.entries().items()
        if compared in (kind.compares, *kind.also_compares)
    ]
    makers = {key: name for name in [*fitting, *taken[::-1]] for key in metrics[name].keys}

    usual = taken[0] if taken else "loss"
    if config.weighting.class_weights:  # Accuracy would choose the model that minds them least.
        usual = "macro-f1" if usual in ("accuracy", "micro-f1") else usual
    best_by = config.saving.best_checkpoint_metric or usual
    if best_by in fitting:
        best_by = _main_score(metrics[best_by])
    if best_by in makers:
        taken.append(makers[best_by])
    elif best_by not in losses:
        raise unknown("--best-checkpoint-metric", best_by, [*losses, *makers])
    made = [make_metric(metrics[name], config.flags) for name in dict.fromkeys(taken)]
    return Validation(columns, parts, made, best_by, usual_remedy(config))
