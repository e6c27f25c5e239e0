"""Fits a model to the task that it is about to be trained for."""

from dataclasses import asdict

from lmkit.criteria.base import Criterion
from lmkit.data.store import Columns, DataFolder
from lmkit.errors import LmkitError
from lmkit.models.adapters import is_trained_with_adapters
from lmkit.models.bundle import Bundle
from lmkit.options import Given
from lmkit.registry import criteria, families, tasks
from lmkit.tasks.base import Task
from lmkit.tasks.schema import TEXT, schema_of

_KEPT_SEARCH_SETTINGS = ("beam", "lenpen", "no_repeat_ngram")


def choose_task(
    name: str | None, pretraining: bool, data: DataFolder, family: str, bundle: Bundle | None
) -> type[Task]:
    if not name and pretraining:
        earlier = bundle and bundle.purpose.task
        name = earlier if earlier and tasks[earlier].pretraining else families[family].objective
    if not name and data.task == TEXT:
        raise LmkitError(
            f"{data.path} holds a corpus for `lmkit pretrain`; name labelled files with --train"
        )
    name = tasks.resolve(name or data.task)
    kind = tasks[name]
    if kind.pretraining != pretraining or not kind.criteria:
        home = "pretrain" if kind.pretraining else "finetune" if kind.criteria else "predict"
        raise LmkitError(f"--task {name} belongs to `lmkit {home}`")
    if type(kind.schema) is not type(schema_of(data.task)):
        raise LmkitError(
            f"{data.path} was made for --task {data.task}; "
            f"run `lmkit preprocess --task {name}` to make data for {name}"
        )
    return kind


def choose_criterion(name: str | None, task: Task, train: Columns, given: Given) -> Criterion:
    fitting = task.fitting_criteria(train)
    task.criterion = criteria.resolve(name or fitting[0])
    kind = criteria[task.criterion]
    if task.criterion not in fitting and task.name not in kind.fits:
        raise LmkitError(
            f"--criterion {name} does not fit this task, model and data; choose from: "
            f"{', '.join(fitting)}"
        )
    return kind(given.take(kind.Options), task.readout)


def prepare(task: Task, criterion: Criterion, data: DataFolder, train: Columns) -> None:
    """For a new run. A resumed one finds all this in its checkpoint."""
    bundle, purpose = task.bundle, task.bundle.purpose
    labels, is_same_task = purpose.labels, purpose.task == task.name
    purpose.dataset, purpose.columns, purpose.fitted = data.dataset, data.text_columns, {}
    if not task.generates():
        purpose.generation = {}
    elif not is_same_task:
        purpose.generation = {
            key: value for key, value in purpose.generation.items() if key in _KEPT_SEARCH_SETTINGS
        }
    if not is_same_task:
        purpose.labels = []
    if bundle.config.output_layers and not getattr(task.options, "feature_based", False):
        bundle.reconfigure(output_layers=())
    bundle.tokenizer.source = data.tokenizer.source
    task.prepare(train)
    if data.tokenizer.source and not bundle.config.source_vocab_size:
        raise LmkitError(
            f"the sources in {data.path} have a vocabulary that the model lacks; "
            "train with --task translation --stage 1"
        )

    heads = task.heads() | ({"vocabulary": 0} if criterion.needs_vocabulary else {})
    # A head of the right size is still the wrong one if its outputs meant something else.
    same_outputs = is_same_task and labels == purpose.labels
    bundle.use_heads(heads, afresh=() if same_outputs else tuple(heads.keys() - {"vocabulary"}))
    purpose.task, purpose.options = task.name, asdict(task.options)


def freeze(task: Task) -> None:
    adapted = task.bundle.config.lora_rank > 0
    for name, weight in task.bundle.model.named_parameters():
        weight.requires_grad_(task.trains(name) and (not adapted or is_trained_with_adapters(name)))
