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


def can_predict(kind: type[Task]) -> bool:
    return (kind.predict, kind.predict_records) != (Task.predict, Task.predict_records)


def predicting_tasks() -> dict[str, type[Task]]:
    return {name: kind for name, kind in tasks.entries().items() if can_predict(kind)}
