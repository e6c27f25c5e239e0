"""The registered tasks, by the command that takes them."""

from lmkit.registry import tasks
from lmkit.tasks.base import Task
from lmkit.tasks.pretraining.base import Pretraining


def trainable_tasks(pretraining: bool | None = None) -> dict[str, type[Task]]:
    """Those for pre-training, those for fine-tuning, or all."""
    return {
        name: kind
        for name, kind in tasks.entries().items()
        if kind.criteria and pretraining in (None, issubclass(kind, Pretraining))
    }


def predicting_tasks() -> dict[str, type[Task]]:
    unsupplied = (Task.predict, Task.predict_records)
    found = tasks.entries().items()
    return {
        name: kind for name, kind in found if (kind.predict, kind.predict_records) != unsupplied
    }
