"""Chooses a run's task and criterion, and fits the model to them."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from torch import Tensor

from lmkit.criteria.base import Criterion
from lmkit.data.examples import Batch
from lmkit.data.store import Columns, DataFolder
from lmkit.errors import LmkitError
from lmkit.models.adapters import frozen_rows, is_trained_with_adapters
from lmkit.models.bundle import Bundle
from lmkit.models.family import Family
from lmkit.models.gloss import start_as_gloss
from lmkit.models.heads import DETECTION, PROJECTIONS
from lmkit.models.init_from_corpus import init_from_corpus
from lmkit.models.model import Model
from lmkit.models.students import keep_layers
from lmkit.progress import log
from lmkit.registry import criteria, tasks
from lmkit.runtime.devices import in_fp32
from lmkit.tasks.base import Task
from lmkit.tasks.catalogue import trainable_tasks
from lmkit.tasks.finetuning.classification import Labelling
from lmkit.tasks.finetuning.regression import Regression
from lmkit.tasks.finetuning.reranking import is_reranker
from lmkit.tasks.generative import GenerativeTask
from lmkit.tasks.schema import TEXT, schema_of
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.training.config import TrainConfig

_KEPT_SEARCH_SETTINGS = (
    "beam",
    "lenpen",
    "no_repeat_ngram",
    "repetition_penalty",
    "banned_tokens",
    "renormalize",
)


def choose_task(
    config: TrainConfig, data: DataFolder, family: Family, bundle: Bundle | None
) -> type[Task]:
    name, pretraining = config.objective.task, config.pretraining
    if not name and pretraining:
        earlier = bundle.metadata.task if bundle else None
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
    if (
        bundle
        and is_reranker(bundle)
        and issubclass(kind, Regression | Labelling)
        and not config.objective.criterion
    ):
        raise LmkitError(
            f"{config.start.model} is a reranker, and --task {name} would undo what it has "
            f"learned; use --task reranking. If you do mean {name}, name its --criterion, "
            f"such as {kind.criteria[0]}"
        )
    return kind


def choose_criterion(
    config: TrainConfig, name: str | None, task: Task, train: Columns
) -> Criterion:
    fitting = task.fitting_criteria(train)
    # An option that only one of them has, such as --margin, chooses that one.
    implied = max(fitting, key=lambda each: len(config.given(criteria[each].Options)))
    task.criterion = criteria.resolve(name or implied)
    kind = criteria[task.criterion]
    if task.criterion not in fitting and task.name not in kind.fits:
        raise LmkitError(
            f"--criterion {name} does not fit this task, model and data; choose from: "
            f"{', '.join(fitting)}"
        )
    return kind(config.options_of(kind.Options), partial(_readout_in_fp32, task))


def weigh_classes(config: TrainConfig, task: Task, criterion: Criterion, train: Columns) -> None:
    weights = task.class_weights(train, config.weighting) if criterion.takes_class_weights else None
    if weights is None:
        raise LmkitError(
            f"--class-weights does not apply to --task {task.name} "
            f"with --criterion {task.criterion}"
        )
    criterion.class_weights = tuple(weights.tolist())
    shown = (f"{name[:40]} {x:.3g}" for name, x in zip(task.labels[:12], weights, strict=False))
    log.info("class weights: %s%s", ", ".join(shown), ", ..." * (len(weights) > 12))


def _readout_in_fp32(task: Task, model: Model, states: Tensor, batch: Batch) -> Tensor:
    with in_fp32(states.device):
        return task.readout(model, states.float(), batch)


def prepare_model(
    config: TrainConfig,
    task: Task,
    criterion: Criterion,
    data: DataFolder,
    train: Columns,
    tokenizer: Tokenizer,
    teacher_labels: list[str] | None,
) -> bool:
    """Readies the model of a new run. Returns whether it is tuned for this very task already.

    `tokenizer` is the model's own, with any new tokens.
    """
    draft, metadata, start = task.draft, task.draft.metadata, config.start
    name = str(config.model_name) if Path(str(config.model_name)).exists() else draft.origin
    gets_tokens = len(tokenizer) > len(draft.tokenizer)
    base = draft.as_base(name, gets_tokens) if config.lora.lora_rank else None
    labels, heads_before = metadata.labels, dict(metadata.heads)
    is_same_task, had_source_encoder = task.is_done_by(draft), draft.config.source_layers > 0

    draft.reconfigure(**config.dropout.changes(draft.config))
    metadata.fast |= start.fast
    if tokenizer is not draft.tokenizer:
        draft.adopt_tokenizer(tokenizer)
    if start.keep_layers or start.keep_decoder_layers:
        keep_layers(draft, start.keep_layers, start.keep_decoder_layers)
    if start.pretrained_layers is not None:
        draft.reset_blocks_after(start.pretrained_layers)
    fit_to_data(task, data, train, teacher_labels)
    if not draft.config.source_vocab_size and data.tokenizer.has_source_vocabulary:
        raise LmkitError(
            f"the sources in {data.path} have a vocabulary that the model lacks; "
            "train with --task translation --stage 1"
        )

    heads = task.heads() | ({"vocabulary": 0} if criterion.needs_vocabulary else {})
    # A head of the right size is still the wrong one if its outputs meant something else.
    same_outputs = is_same_task and labels == metadata.labels
    labelled = tuple(heads.keys() - {"vocabulary", *DETECTION, *PROJECTIONS})
    earlier = draft.model.heads
    draft.use_heads(heads, afresh=() if same_outputs else labelled)
    if is_same_task and labels and labels == metadata.labels[: len(labels)] and not same_outputs:
        draft.start_heads_from(earlier)
        log.info("it starts from the earlier head, with %s added", metadata.labels[len(labels) :])
    metadata.task, metadata.options = task.name, asdict(task.options)
    if base:
        draft.attach_adapters(config.lora, base)

    if config.pretraining and start.arch and not start.paper_init:
        init_from_corpus(draft, train["text"])
    elif draft.config.source_layers and not (had_source_encoder or start.paper_init):
        start_as_gloss(draft.model, draft.tokenizer, train["source"], train["target"])
    return same_outputs and heads.items() <= heads_before.items() and not config.pretraining


def fit_to_data(
    task: Task, data: DataFolder, train: Columns, teacher_labels: list[str] | None = None
) -> None:
    """Prepares all that a run's examples depend on, and drops what was for another task."""
    draft, metadata = task.draft, task.draft.metadata
    is_same_task = metadata.task == task.name
    metadata.dataset, metadata.columns = data.dataset, data.text_columns
    task.state = task.State(**{name: getattr(task.state, name) for name in task.State.kept})
    if not isinstance(task, GenerativeTask):
        metadata.generation = {}
    elif not is_same_task:
        kept = [name for name in metadata.generation if name in _KEPT_SEARCH_SETTINGS]
        metadata.generation = {name: metadata.generation[name] for name in kept}
    task.labels = teacher_labels or (task.labels if is_same_task else [])
    if draft.config.output_layers and not getattr(task.options, "feature_based", False):
        draft.reconfigure(output_layers=())
    draft.tokenizer.source = data.tokenizer.source
    task.prepare(train)


def freeze_weights(task: Task) -> None:
    """Freezes what the task does not train, and with LoRA all but the adapters and heads."""
    adapted, base = task.bundle.config.lora_rank > 0, task.bundle.metadata.base
    for name, weight in task.bundle.model.named_parameters():
        is_free = not adapted or is_trained_with_adapters(name, base) or name in frozen_rows(base)
        weight.requires_grad_(task.trains(name) and is_free)
