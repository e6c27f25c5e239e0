"""Chooses the task that `predict` does with a model, and how it reads its inputs."""

from dataclasses import replace
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.readers.inputs import Inputs
from lmkit.options import Flags, resolve
from lmkit.registry import tasks
from lmkit.tasks.base import Task
from lmkit.tasks.catalogue import can_predict, predicting_tasks
from lmkit.tasks.finetuning.tagging import TaggingState
from lmkit.tasks.generative import GenerativeTask
from lmkit.text.words import WordSplitter


def choose_predicting_task(own: Task, name: str | None, flags: Flags, model_name: str) -> Task:
    """The model's `own` task, or one that any model can do, with the user's options."""
    kind = tasks[name or own.name]
    if not can_predict(kind) or not (kind is type(own) or kind.fits_any_model):
        others = [name for name, each in predicting_tasks().items() if each.fits_any_model]
        advice = "use `lmkit generate`" if isinstance(own, GenerativeTask) else "fine-tune it first"
        raise LmkitError(
            f"{model_name} was trained for {own.bundle.metadata.task}; {advice}, "
            f"or choose a --task from: {', '.join(others)}"
        )
    stored = own.bundle.metadata.options if kind is type(own) else {}
    asked: Any = resolve(kind.PredictOptions, stored, flags)
    task = kind(resolve(kind.Options, stored, vars(asked)), own.bundle)
    task.predict_options = asked
    return task


def read_as_in_training(inputs: Inputs, task: Task) -> Inputs:
    """Makes a model's own task read new inputs with its training data's columns and words."""
    if task.name != (metadata := task.bundle.metadata).task:
        return inputs
    options = replace(inputs.options, dataset=inputs.options.dataset or metadata.dataset)
    splitter = WordSplitter(**TaggingState.of(task.bundle).words)
    columns = tuple(metadata.columns)
    return replace(inputs, options=options, trained_columns=columns, split_words=splitter)
