"""Checks that a teacher can teach a run's task, and joins it to the run's loss."""

from lmkit.criteria.base import Criterion, Readout
from lmkit.criteria.distillation import (
    Distillation,
    DistillationOptions,
    among_choices,
    between_values,
    for_each_label,
)
from lmkit.data.examples import joined
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.options import flag
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.tasks.base import Task, task_of
from lmkit.tasks.finetuning.regression import RegressionState
from lmkit.tasks.pretraining.base import Pretraining

_GAPS = {"mse": between_values, "binary-cross-entropy": for_each_label} | dict.fromkeys(
    (
        "listwise",
        "cross-entropy",
        "label-smoothed-cross-entropy",
        "masked-lm",
        "span",
        "auxiliary-lm",
    ),
    among_choices,
)


def with_teacher(
    task: Task, own: Criterion, teacher: LoadedModel, options: DistillationOptions
) -> Criterion:
    """The run's criterion, with distillation from a teacher added."""
    if problem := _obstacle(task, teacher.bundle):
        raise LmkitError(f"--teacher {options.teacher} {problem}")
    gap = between_values if task.compares == "value" else _GAPS[task.criterion]
    readout = None if _predicts_tokens(task) else _readout(task, teacher.task)
    return Distillation(options, own, teacher.engine.models[0], readout, gap)


def _predicts_tokens(task: Task) -> bool:
    return "vocabulary" in task.heads()


def _obstacle(task: Task, teacher: Bundle) -> str | None:
    ours, theirs = task.bundle.metadata, teacher.metadata
    if task.criterion not in _GAPS:
        return f"cannot go with --criterion {task.criterion}"
    if _predicts_tokens(task):
        stacks = {(x.config.causal, x.config.decoder_layers > 0) for x in (task.bundle, teacher)}
        if "vocabulary" not in theirs.heads or len(stacks) > 1:
            return "does not predict tokens in the way that this model does"
    elif not task.is_done_by(teacher):
        return f"was trained for {theirs.task}, and this run is for {ours.task}"
    elif theirs.labels != ours.labels:
        lacking = min(set(ours.labels) - set(theirs.labels), default="")
        return f"lacks the label {lacking!r}; it has {', '.join(theirs.labels[:20])}"
    size = teacher.config.positions
    if too_long := [flag(name) for name, limit in _length_limits(task).items() if limit > size]:
        return f"reads at most {size} tokens; set {' and '.join(too_long)} to that or less"
    their_readings = _readings(task_of(teacher))
    for name, is_on in _readings(task).items():
        if is_on != their_readings[name]:
            return f"and this run differ in {flag(name)}, and so would not read inputs alike"
    if _layout(task.bundle) != _layout(teacher):
        return "lays out its inputs in another way; choose a student of its family"
    return None


def _readings(task: Task) -> dict[str, bool]:
    """What these options come to, since a default can depend on the family and the data."""
    return {
        "symmetric": getattr(task, "reads_both_orders", False),
        "source_as_prefix": getattr(task.options, "source_as_prefix", False),
    }


def _length_limits(task: Task) -> dict[str, int]:
    """By the option that sets each."""
    if isinstance(task, Pretraining):
        return {"tokens_per_sample": task.length}
    positions, options = task.bundle.config.positions, vars(task.options)
    return {name: options[name] or positions for name in options if name.endswith("_positions")}


def _layout(bundle: Bundle) -> tuple[object, ...]:
    """Equal for models that can read the same batches."""
    framed = bundle.family.frame(bundle.tokenizer, [joined(7, 8), joined(9)])
    return framed.ids.tolist(), framed.pooled_position, framed.source is None


def _readout(student: Task, teacher: Task) -> Readout:
    """The teacher's own readout. Values are brought to the student's scale."""
    if type(teacher) is not type(student):  # A published reranker is loaded for regression.
        teacher = type(student)(student.options, teacher.bundle)
    if student.compares != "value":
        return teacher.readout
    scales = (RegressionState.of(each.bundle).scale for each in (teacher, student))
    (mean, deviation), (our_mean, our_deviation) = scales
    return lambda *given: (teacher.readout(*given) * deviation + mean - our_mean) / our_deviation
