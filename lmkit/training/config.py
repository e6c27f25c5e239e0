"""`TrainConfig`: all that `pretrain` or `finetune` was asked for, checked before any work."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from lmkit.checkpoints.sweep_record import SweepRecord
from lmkit.criteria.class_weights import ClassWeightOptions
from lmkit.criteria.distillation import DistillationOptions
from lmkit.errors import LmkitError
from lmkit.io.readers.inputs import FileOptions, ReadOptions
from lmkit.models.adapters import LoraOptions
from lmkit.models.languages import LanguageOptions
from lmkit.models.sizes import DropoutOptions, SizeOptions, StartOptions
from lmkit.options import Flags, Option, argument, by_name, given, names, refuse, resolve
from lmkit.preprocessing.hold_out import HoldOutOptions
from lmkit.registry import architectures, criteria, metrics
from lmkit.runtime.devices import DeviceOptions
from lmkit.tasks.base import Task
from lmkit.tasks.catalogue import trainable_tasks
from lmkit.tokenization.new_tokens import NewTokenOptions
from lmkit.tokenization.vocabulary import VocabularyOptions
from lmkit.training.options import (
    SETTING_GROUPS,
    BatchOptions,
    DurationOptions,
    ObjectiveOptions,
    SavingOptions,
    ScaleOptions,
    SweepOptions,
)

T = TypeVar("T")
DATA = argument("data", "mixture")
_STUDENT_OPTIONS = ("keep_layers", "keep_decoder_layers")
_FAST: dict[str, Any] = {
    "rotary": True,
    "gated_ffn": True,
    "pre_norm": True,
    "optimizer": "quick-muon",
    "embedding_lr_scale": 4.0,
    "lr_scheduler": "linear",
    "warmup_ratio": 0.05,
    "adam_betas": "0.9,0.98",
    "clip_norm": 1.0,
}


@dataclass(frozen=True)
class TrainConfig:
    """The options of a run, as far as they do not depend on its model or its data.

    `options_of` resolves the rest, whose defaults do: the task's, the criterion's and the
    optimiser's. training/defaults.py then fills in the batch and the duration.
    """

    start: StartOptions
    size: SizeOptions
    dropout: DropoutOptions
    lora: LoraOptions
    languages: LanguageOptions
    vocabulary: VocabularyOptions
    new_tokens: NewTokenOptions
    objective: ObjectiveOptions
    distillation: DistillationOptions
    weighting: ClassWeightOptions
    duration: DurationOptions
    batches: BatchOptions
    saving: SavingOptions
    scale: ScaleOptions
    device: DeviceOptions
    pretraining: bool = False
    flags: Flags = field(default_factory=dict)
    """What the user gave, with the data folder as `data`."""

    @classmethod
    def of(cls, flags: Flags, pretraining: bool) -> Self:
        is_student = flags.keys() >= {"teacher"} and flags.keys() & _STUDENT_OPTIONS
        if is_student and not flags.keys() & {"arch", "model"}:
            flags = {**flags, "model": flags["teacher"]}
        # A sweep's best run may change, and this run's record has to name the one that it took.
        paths = {x: Path(flags[x]).expanduser() for x in flags.keys() & {"model", "teacher"}}
        sweeps = {name: SweepRecord.of(path) for name, path in paths.items()}
        flags = {**flags, **{x: each.best_run(paths[x]) for x, each in sweeps.items() if each}}
        config = resolve(cls, _fast_options(flags, pretraining), flags)
        start = replace(
            config.start, arch=config.start.arch and architectures.resolve(flags["arch"])
        )
        config = replace(config, start=start, pretraining=pretraining, flags=flags)
        config._refuse_contradictions()
        return config

    def options_of(self, group: type[T], *defaults: Flags) -> T:
        """A group of options: the user's values, or else those of --fast, or else `defaults`."""
        return resolve(group, *defaults, _fast_options(self.flags, self.pretraining), self.flags)

    def given(self, *groups: type) -> list[str]:
        """The names of these groups' options that the user gave."""
        return given(self.flags, *groups)

    @property
    def command(self) -> str:
        return "pretrain" if self.pretraining else "finetune"

    @property
    def declared(self) -> dict[str, Option]:
        return by_name(training_groups(self.pretraining), DATA)

    def given_values(self) -> dict[str, Any]:
        """The user's options in their own types, whichever way they were given."""
        declared = self.declared
        return {x: replace(declared[x], choices=()).check(self.flags[x]) for x in self.flags}

    @property
    def model_path(self) -> Path | None:
        """Where the --model is, or would be if it were not a hub's."""
        return Path(self.start.model).expanduser().resolve() if self.start.model else None

    @property
    def model_name(self) -> str | None:
        """The --model, with its whole path if it is on disk."""
        path = self.model_path
        return str(path) if path and path.exists() else self.start.model

    def refuse_unused(self, task: Task, used: Iterable[type]) -> None:
        """Refuses the options of other tasks, criteria and metrics than this run has."""
        optional = self.given(*_optional_groups(self.pretraining))
        known = names(task.Options, *used, *_COMMON_GROUPS)
        context = f"this run (--task {task.name}, --criterion {task.criterion})"
        refuse((name for name in optional if name not in known), context)

    def _refuse_contradictions(self) -> None:
        start, has_lora = self.start, self.lora.lora_rank is not None
        if bool(start.arch) == bool(start.model):
            raise LmkitError("give either --arch, to start from random weights, or --model")
        if start.arch or not has_lora:
            refuse(self.given(LoraOptions), "--arch" if start.arch else "a run without --lora-rank")
        if start.arch or has_lora:
            cuts = [name for name in ("pretrained_layers", *_STUDENT_OPTIONS) if name in self.flags]
            refuse(cuts, "--arch" if start.arch else "a run with --lora-rank")
        if not self.distillation.teacher:
            refuse(self.given(DistillationOptions), "a run without --teacher")
        if path := self.model_path:
            unfit = self.given(SizeOptions) + ["fast"] * start.fast
            refuse(unfit, "a --model that already has weights")
            if Path(save_dir := self.saving.save_dir).resolve() in (path, *path.parents):
                raise LmkitError(
                    f"--save-dir {save_dir} holds the --model; choose another --save-dir"
                )
        draws_weights = start.arch if self.pretraining else self.flags.get("stage") == 1
        if start.paper_init and not draws_weights:
            refuse(["paper_init"], "any run but `pretrain --arch` and `finetune --stage 1`")


def _fast_options(flags: Flags, pretraining: bool) -> dict[str, Any]:
    """What --fast stands for. Pre-training seldom sees a text often enough to need dropout."""
    return _FAST | ({"dropout": 0.0} if pretraining else {}) if flags.get("fast") else {}


_MODEL_GROUPS: list[type] = [StartOptions, SizeOptions, DropoutOptions, ObjectiveOptions]
_RUN_GROUPS: list[type] = [LoraOptions, DistillationOptions, *SETTING_GROUPS, DeviceOptions]
_COMMON_GROUPS = _MODEL_GROUPS + _RUN_GROUPS


def _optional_groups(pretraining: bool) -> list[type]:
    """The options of each task, criterion and metric that the command can use."""
    own = trainable_tasks(pretraining)
    kinds = [*own.values(), *(criteria[name] for task in own.values() for name in task.criteria)]
    kinds += [kind for kind in criteria.entries().values() if own.keys() & kind.fits]
    return [kind.Options for kind in kinds + ([] if pretraining else [*metrics.entries().values()])]


def training_groups(pretraining: bool) -> list[type]:
    """All the options of `pretrain`, or of `finetune`."""
    groups = [*_MODEL_GROUPS, *_optional_groups(pretraining), *_RUN_GROUPS, SweepOptions]
    if pretraining:
        return [*groups, NewTokenOptions]
    return [
        FileOptions,
        HoldOutOptions,
        ReadOptions,
        *groups,
        ClassWeightOptions,
        VocabularyOptions,
        NewTokenOptions,
    ]
