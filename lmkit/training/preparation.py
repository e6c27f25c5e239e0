"""Fits a model to the task that it is about to be trained for."""

from dataclasses import asdict

from lmkit.criteria.base import Criterion, Loss
from lmkit.data.store import Columns, DataFolder
from lmkit.errors import LmkitError
from lmkit.models.adapters import is_trained_with_adapters
from lmkit.models.bundle import Bundle
from lmkit.models.family import DETECTION, PROJECTIONS, Family
from lmkit.options import UserOptions
from lmkit.registry import criteria, tasks
from lmkit.tasks.roles import Trainable, trainable_tasks
from lmkit.tasks.schema import TEXT, schema_of

_KEPT_SEARCH_SETTINGS = (
    "beam",
    "lenpen",
    "no_repeat_ngram",
    "repetition_penalty",
    "banned_tokens",
    "renormalize",
)


def choose_task(
    name: str | None, pretraining: bool, data: DataFolder, family: Family, bundle: Bundle | None
) -> type[Trainable]:
    if not name and pretraining:
        earlier = bundle.trained_for.task if bundle else None
        name = earlier if earlier in trainable_tasks(True) else family.objective
    if not name and data.task == TEXT:
        raise LmkitError(
            f"{data.path} holds a corpus for `lmkit pretrain`; name labelled files with --train"
        )
    name = tasks.resolve(name or data.task)
    kind = tasks[name]
    if name not in trainable_tasks(pretraining):
        other = "finetune" if pretraining else "pretrain"
        home = other if name in trainable_tasks() else "predict"
        raise LmkitError(f"--task {name} belongs to `lmkit {home}`")
    if type(kind.schema) is not type(schema_of(data.task)):
        raise LmkitError(
            f"{data.path} was made for --task {data.task}; "
            f"run `lmkit preprocess --task {name}` to make data for {name}"
        )
    return kind


def choose_criterion(name: str | None, task: Trainable, train: Columns, given: UserOptions) -> Loss:
    fitting = task.fitting_criteria(train)
    # An option that only one of them has, such as --margin, chooses that one.
    implied = max(fitting, key=lambda each: len(given.among(criteria[each].Options)))
    task.criterion = criteria.resolve(name or implied)
    kind = criteria[task.criterion]
    if task.criterion not in fitting and task.name not in kind.fits:
        raise LmkitError(
            f"--criterion {name} does not fit this task, model and data; choose from: "
            f"{', '.join(fitting)}"
        )
    options = given.take(kind.Options)
    return kind(options, task.readout) if issubclass(kind, Criterion) else kind(options)


def fit_to_data(
    task: Trainable, data: DataFolder, train: Columns, taught_labels: list[str] | None = None
) -> None:
    """All that a run's examples depend on. It drops what the model kept for another task."""
    bundle, trained_for = task.draft, task.draft.trained_for
    is_same_task = trained_for.task == task.name
    trained_for.dataset, trained_for.columns = data.dataset, data.text_columns
    trained_for.fitted = {
        name: x for name, x in trained_for.fitted.items() if name in task.kept_settings
    }
    if not task.generates():
        trained_for.generation = {}
    elif not is_same_task:
        kept = [name for name in trained_for.generation if name in _KEPT_SEARCH_SETTINGS]
        trained_for.generation = {name: trained_for.generation[name] for name in kept}
    if not is_same_task:
        trained_for.labels = []
    trained_for.labels = taught_labels or trained_for.labels
    if bundle.config.output_layers and not getattr(task.options, "feature_based", False):
        bundle.reconfigure(output_layers=())
    bundle.tokenizer.source = data.tokenizer.source
    task.prepare(train)


def prepare(
    task: Trainable,
    criterion: Loss,
    data: DataFolder,
    train: Columns,
    taught_labels: list[str] | None,
) -> bool:
    """For a new run. Returns whether the model could do this very task before."""
    bundle, trained_for = task.draft, task.draft.trained_for
    labels, is_same_task = trained_for.labels, trained_for.task == task.name
    heads_before = dict(trained_for.heads)
    fit_to_data(task, data, train, taught_labels)
    if not bundle.config.source_vocab_size and data.tokenizer.has_source_vocabulary:
        raise LmkitError(
            f"the sources in {data.path} have a vocabulary that the model lacks; "
            "train with --task translation --stage 1"
        )

    heads = task.heads() | ({"vocabulary": 0} if criterion.needs_vocabulary else {})
    # A head of the right size is still the wrong one if its outputs meant something else.
    same_outputs = is_same_task and labels == trained_for.labels
    labelled = tuple(heads.keys() - {"vocabulary", *DETECTION, *PROJECTIONS})
    bundle.use_heads(heads, afresh=() if same_outputs else labelled)
    trained_for.task, trained_for.options = task.name, asdict(task.options)
    return same_outputs and heads.items() <= heads_before.items()


def freeze(task: Trainable) -> None:
    adapted, base = task.bundle.config.lora_rank > 0, task.bundle.trained_for.base
    for name, weight in task.bundle.model.named_parameters():
        is_free = not adapted or is_trained_with_adapters(name, base)
        weight.requires_grad_(task.trains(name) and is_free)
