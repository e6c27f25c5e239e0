"""Groups runs into settings that differ in more than the seed, and ranks those."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lmkit.criteria.class_weights import ClassWeightOptions
from lmkit.criteria.distillation import DistillationOptions
from lmkit.experiments.summary import TRAINING_LOSS, RunSummary
from lmkit.metrics.base import is_better_lower
from lmkit.metrics.significance import welch_p_value
from lmkit.models.adapters import LoraOptions
from lmkit.models.sizes import DropoutOptions, SizeOptions, StartOptions
from lmkit.options import flag, names
from lmkit.registry import criteria
from lmkit.training.options import OptimizerOptions
from lmkit.training.provenance import BOOKKEEPING, DATA_OPTIONS
from lmkit.training.run_folder import VALID_DATA

SIGNIFICANT = 0.05
_DIGEST_OF = {name: name for name in ("model", "teacher", "add_tokens")}
_DIGEST_OF |= dict.fromkeys((*DATA_OPTIONS, "valid", "validpref"), "data")
_LEAVE_THE_LOSS_ALONE = {
    *names(StartOptions, SizeOptions, DropoutOptions, LoraOptions, OptimizerOptions),
    *("seed", "route_to_model", "best_checkpoint_metric", "dropout_until"),
}


@dataclass(frozen=True)
class Setting:
    """Finished runs that differ only in their seed."""

    options: dict[str, Any]
    runs: list[RunSummary]
    scores: list[float]

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def std(self) -> float | None:
        return stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Comparison:
    metric: str
    settings: list[Setting]
    """The best first."""
    left_out: dict[Path, str]
    """Runs that are in no setting, and why."""
    obstacle: str | None
    """Why the figure does not mean the same in all the settings."""

    @property
    def best_run(self) -> Path | None:
        if self.obstacle or not self.settings:
            return None
        scores = {
            x.path: y for each in self.settings for x, y in zip(each.runs, each.scores, strict=True)
        }
        return (min if is_better_lower(self.metric) else max)(scores, key=scores.__getitem__)

    @property
    def p_value(self) -> float | None:
        """Of the gap between the two best settings, if each has several seeds."""
        scores = [setting.scores for setting in self.settings[:2]]
        can_test = len(scores) == 2 and min(map(len, scores)) > 1 and not self.obstacle
        return welch_p_value(*scores) if can_test else None


def compare(
    runs: list[RunSummary], figure: str | None = None, swept: Iterable[str] = ()
) -> Comparison:
    """`swept` options are shown even if they do not vary."""
    finished = [run for run in runs if run.is_finished]
    metric = figure or _usual_metric(finished)
    scored = [run for run in finished if metric in run.figures]
    left_out = {
        run.path: f"it has no {metric}" if run.is_finished else "it is unfinished"
        for run in runs
        if not (run.is_finished and metric in run.figures)
    }
    columns = _columns(scored, list(swept))
    groups: dict[tuple[Any, ...], dict[Any, RunSummary]] = {}
    for number, run in enumerate(scored):
        by_seed = groups.setdefault(tuple(values[number] for values in columns.values()), {})
        # A copy of a run would pass for a seed that changes nothing.
        if (first := by_seed.setdefault(run.value("seed"), run)) is not run:
            left_out[run.path] = f"it has the setting and the seed of {first.path}"
    settings = [
        Setting(
            dict(zip(columns, values, strict=True)),
            [*own.values()],
            [x.figures[metric] for x in own.values()],
        )
        for values, own in groups.items()
    ]
    settings.sort(key=lambda setting: setting.mean, reverse=not is_better_lower(metric))
    return Comparison(metric, settings, left_out, _obstacle(scored, metric))


def _columns(runs: list[RunSummary], swept: list[str]) -> dict[str, list[Any]]:
    """Each run's value of the options that tell settings apart."""
    given = (name for run in runs for name in run.given if name not in BOOKKEEPING)
    columns = {}
    for name in dict.fromkeys([*swept, *given]):
        values = [run.value(name) for run in runs]
        if name in _DIGEST_OF and name not in swept:
            # A file is the same one under any path.
            digests = [run.digests[_DIGEST_OF[name]] for run in runs]
            values = [values[digests.index(digest)] for digest in digests]
        if name != "seed" and (name in swept or len(set(values)) > 1):
            columns[name] = values
    for name in ("model", "teacher", "data"):
        # And one path may have held different files.
        rows = [tuple(values[n] for values in columns.values()) for n in range(len(runs))]
        digests = [run.digests[name] for run in runs]
        if len(set(zip(rows, digests, strict=True))) > len(set(rows)):
            columns[f"{name}_digest"] = [digest and digest[:8] for digest in digests]
    return columns


def _differing(runs: list[RunSummary], options: Iterable[str]) -> list[str]:
    """Among those that the runs have all recorded."""
    shared = (name for name in options if all(name in run.identity for run in runs))
    return [name for name in shared if len({repr(run.identity[name]) for run in runs}) > 1]


def _criterion_options() -> list[str]:
    own = (kind.Options for kind in criteria.entries().values())
    return ["criterion", *names(DistillationOptions, ClassWeightOptions, *own)]


def _usual_metric(runs: list[RunSummary]) -> str:
    """The runs' own. Where their criteria differ, the plain likelihood stands in for the loss."""
    validated = [run for run in runs if run.metric != TRAINING_LOSS]
    shared = [x.metric for x in validated if all(x.metric in run.figures for run in validated)]
    # Class weights are there to raise F1, at accuracy's cost.
    shared.sort(key=lambda name: name not in ("f1", "macro_f1"))
    metric = shared[0] if shared else "loss" if validated else TRAINING_LOSS
    has_likelihood = all("nll_loss" in run.figures for run in validated)
    is_mixed = metric == "loss" and _differing(validated, _criterion_options())
    return "nll_loss" if is_mixed and has_likelihood else metric


def _obstacle(runs: list[RunSummary], metric: str) -> str | None:
    is_loss = metric.endswith("loss")
    recorded = (name for run in runs[:1] for name in run.identity if " " not in name)
    harmless = {*_LEAVE_THE_LOSS_ALONE, *(_criterion_options() if metric == "nll_loss" else ())}
    if is_loss and (changed := _differing(runs, (x for x in recorded if x not in harmless))):
        changed = ["task"] if "task" in changed else changed
        return f"{flag(changed[0])} changes what {metric} measures"
    if is_loss and metric != TRAINING_LOSS and _differing(runs, [VALID_DATA]):
        return "the runs differ in their validation data or their tokenizer"
    if metric == TRAINING_LOSS and len({run.digests["data"] for run in runs}) > 1:
        return "the runs differ in their data, and none of it is held out"
    sets = [run.validation for run in runs if run.validation]
    # Some answers are stored as positions of tokens, and so follow the tokenizer.
    by_tokenizer = {(each["records"], each["tokenizer"], each["answers"]) for each in sets}
    sizes, tokenizers = ({each[name] for each in sets} for name in ("records", "tokenizer"))
    if len(sizes) > 1 or len(by_tokenizer) > len(tokenizers):
        return "the runs differ in their validation data"
    return None
