"""What `pretrain` and `finetune` do: from a `TrainConfig` to a new or a resumed run."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from lmkit.checkpoints import upgrades
from lmkit.checkpoints.fairseq.data import FairseqData
from lmkit.criteria.base import Criterion
from lmkit.data.examples import Examples
from lmkit.data.mixture import Mixture, mixed
from lmkit.data.store import Columns, DataFolder
from lmkit.errors import LmkitError
from lmkit.models.adapters import frozen_rows
from lmkit.models.building import family_of
from lmkit.models.bundle import Bundle
from lmkit.models.draft import Draft
from lmkit.models.languages import LanguageOptions
from lmkit.options import names, refuse
from lmkit.preprocessing.raw_data import RawData
from lmkit.progress import amount_of_bytes, log
from lmkit.registry import architectures
from lmkit.runtime.devices import note_idle_cards, place
from lmkit.runtime.distributed import Workers, join_workers
from lmkit.runtime.memory import is_out_of_memory
from lmkit.tasks.base import Task
from lmkit.tasks.pretraining.base import Pretraining, phase_ends
from lmkit.training import provenance
from lmkit.training.config import TrainConfig
from lmkit.training.defaults import resolve_settings
from lmkit.training.dry_run import time_and_memory
from lmkit.training.identity import Identity
from lmkit.training.inputs import RunInputs
from lmkit.training.memory import memory_advice
from lmkit.training.options import Settings
from lmkit.training.plan import Plan, bytes_in, resolved_options
from lmkit.training.preparation import (
    choose_criterion,
    choose_task,
    freeze_weights,
    prepare_model,
    weigh_classes,
)
from lmkit.training.run_folder import (
    TRAIN_DATA,
    VALID_DATA,
    WEIGHTS,
    RunFolder,
    changes,
)
from lmkit.training.state import State
from lmkit.training.teacher import with_teacher
from lmkit.training.trackers import require_trackers
from lmkit.training.trainer import Trainer, is_finished
from lmkit.training.validation import Validation, plan_validation

_SHAPE_THE_STATE = ("optimizer", "bias_correction")


def train(config: TrainConfig, data: DataFolder | RawData) -> Path | Plan | None:
    """Starts or resumes a run, and returns its folder. A dry run gives the first worker a plan."""
    note_idle_cards(config.device, config.command)
    folder = RunFolder(Path(config.saving.save_dir))
    with join_workers(place(config.device)) as workers, ExitStack() as stack:
        workers.on_rank_0(lambda: require_trackers(config.saving))
        if config.saving.dry_run:
            folder.require_usable()
            scratch = stack.enter_context(TemporaryDirectory())
            plan = Run(config, folder, workers, Path(scratch)).plan(data)
            return plan if workers.is_rank_0 else None
        workers.on_rank_0(lambda: stack.enter_context(folder.locked()))
        Run(config, folder, workers).train(data)
    return folder.path


class Run:
    """Sets a run up. Each fact that makes it this run is checked against the folder's record."""

    def __init__(
        self, config: TrainConfig, folder: RunFolder, workers: Workers, scratch: Path | None = None
    ) -> None:
        """A dry run has a `scratch` folder for any data that it has to make."""
        self.config, self.folder, self.workers, self._scratch = config, folder, workers, scratch
        self._identity, self._resumes = Identity(folder), folder.last.exists()
        self._record = self._identity.record
        self._state = folder.read_state() if self._resumes else State()
        self._kept_defaults = (
            upgrades.defaults_of_run(self._record, self._state.edition) if self._record else {}
        )

    def train(self, source: DataFolder | RawData) -> None:
        trainer = self._set_up(source)
        if not self._has_work(settings := trainer.settings):
            # A kill may have come between the last checkpoint and the end.
            self.workers.on_rank_0(lambda: self.folder.status.unlink(missing_ok=True))
            return
        self._announce(trainer)
        self.workers.on_rank_0(lambda: trainer.disk.require_room(self.folder))
        options = resolved_options(self.config, trainer.task, settings, self.workers)
        self._extend_lineage(trainer.task.bundle, options)
        self.workers.on_rank_0(lambda: self._write_records(settings, options))
        with _explaining_lack_of_memory(trainer):
            trainer.run(options)

    def _extend_lineage(self, bundle: Bundle, options: dict[str, Any]) -> None:
        keys = {"model": WEIGHTS, "teacher": "teacher", "train": TRAIN_DATA, "valid": VALID_DATA}
        digests = {name: self._identity.facts.get(key) for name, key in keys.items()}
        earlier = bundle.metadata.lineage[:-1] if self._resumes else bundle.metadata.lineage
        step = provenance.step_of_descent(self.config, options, self._inputs.revisions, digests)
        splits = self._inputs.data.splits.items()
        step["records"] = {name: split.get("records") for name, split in splits if name != "test"}
        bundle.metadata.lineage = [*earlier, step]

    def _write_records(self, settings: Settings, options: dict[str, Any]) -> None:
        config, revisions, adjustable = self.config, self._inputs.revisions, settings.adjustable()
        changed = changes(self._record.get("settings", {}), adjustable)
        session = provenance.session(config, self.workers, self._state.update, changed)
        sessions = [*self._record.get("sessions", ()), session]
        facts = {"given": config.given_values(), "options": options, "revisions": revisions}
        valid = provenance.validation_set(self._inputs.data)
        self.folder.record(
            self._identity.facts, adjustable, **facts, validation=valid, sessions=sessions
        )
        with self.folder.saving():
            provenance.write_run_config(config, self.folder.path, options, revisions, sessions)

    def plan(self, source: DataFolder | RawData) -> Plan:
        began, trainer = time.monotonic(), self._set_up(source)
        starting, seconds, memory = time.monotonic() - began, 0.0, 0
        if self._has_work(trainer.settings):
            self._announce(trainer)
            try:
                trainer.disk.require_room(self.folder)
            except LmkitError as refusal:
                log.warning("the run would be refused: %s", refusal)
            with _explaining_lack_of_memory(trainer):
                seconds, memory = time_and_memory(trainer)
        return Plan(
            parameters=sum(weight.numel() for weight in trainer.task.bundle.model.parameters()),
            updates=trainer.settings.updates,
            tokens=round(trainer.workload.tokens_after(0)),
            seconds=starting + seconds,
            memory_bytes=memory,
            disk_bytes=self._disk_bytes(trainer),
            options=resolved_options(self.config, trainer.task, trainer.settings, self.workers),
        )

    def _disk_bytes(self, trainer: Trainer) -> int:
        own_data = self._inputs.own_data
        return trainer.disk.total + (bytes_in(own_data) if own_data else 0)

    def _set_up(self, source: DataFolder | RawData) -> Trainer:
        config, state = self.config, self._state
        self._identity.note_start(config)
        torch.manual_seed(config.objective.seed)
        self._inputs = inputs = RunInputs(
            config, source, self.folder, self._identity, self.workers, self._scratch
        )
        bundle, teacher, data = inputs.bundle, inputs.teacher, inputs.data
        train = data.open("train")
        task = self._task(data, bundle, is_raw=isinstance(source, RawData))
        criterion = self._criterion(task, train)
        is_tuned = False
        if not self._resumes:  # A resumed run finds all this in its checkpoint.
            labels = teacher.bundle.metadata.labels if teacher else None
            tokenizer = inputs.tokenizer if bundle and inputs.tokenizer else task.tokenizer
            is_tuned = prepare_model(config, task, criterion, data, train, tokenizer, labels)
        freeze_weights(task)
        self._identity.note(vars(config.weighting))
        if config.weighting.class_weights:
            weigh_classes(config, task, criterion, train)
        option_groups = [criterion.Options]
        if teacher:
            criterion = with_teacher(task, criterion, teacher, config.distillation)
        phases = [_examples(task, data, train, phase) for phase in range(len(phase_ends(task)))]
        phases = [upgrades.in_order_of_edition(each, state.edition) for each in phases]
        settings = resolve_settings(config, task, phases, self.workers, state, self._kept_defaults)
        self._identity.note({name: getattr(settings.optimizer, name) for name in _SHAPE_THE_STATE})
        validation = self._validation(task, criterion, data)
        option_groups += [each.Options for each in (validation.metrics if validation else ())]
        config.refuse_unused(task, option_groups)
        parts = (task, criterion, train, phases, validation, settings)
        return Trainer(*parts, self.folder, self.workers, state, is_tuned)

    def _task(self, data: DataFolder, bundle: Bundle | None, is_raw: bool) -> Task:
        config = self.config
        sizes = (
            bundle.config
            if bundle
            else config.size.apply(architectures[str(config.start.arch)].config)
        )
        kind = choose_task(config, data, family_of(sizes), bundle)
        draft = Draft.of(bundle) if bundle else Draft.new(sizes, data.tokenizer)
        # Otherwise -s and -t have named files, and mean nothing to the model.
        if draft.languages or not (is_raw or isinstance(data, FairseqData)):
            draft.reconfigure(**config.languages.codes(draft.languages, data.languages))
        if draft.languages:
            source, target = (getattr(draft.config, name) for name in names(LanguageOptions))
            self._identity.note({"source_lang": source, "target_lang": target})
            log.info("it reads %s and writes %s; -s and -t choose", source, target or source)
        fast = kind.fast_options if config.start.fast and issubclass(kind, Pretraining) else {}
        defaults = (kind.default_options(draft), fast, upgrades.protocol_of(data))
        task = kind(config.options_of(kind.Options, *defaults), draft)
        self._identity.note({"task": task.name})
        return task

    def _criterion(self, task: Task, train: Columns) -> Criterion:
        name = self.config.objective.criterion or self._kept_defaults.get("criterion")
        criterion = choose_criterion(self.config, name, task, train)
        self._identity.note(asdict(task.options) | {"criterion": task.criterion})
        self._identity.note(asdict(criterion.options))
        return criterion

    def _validation(self, task: Task, criterion: Criterion, data: DataFolder) -> Validation | None:
        if "valid" not in data.splits:
            needing = ("patience", "best_checkpoint_metric", "validate_interval_updates")
            refuse([name for name in needing if name in self.config.flags], "data without --valid")
            return None
        validation = plan_validation(self.config, task, criterion, data)
        self._identity.note({"best_checkpoint_metric": validation.best_by})
        return validation

    def _has_work(self, settings: Settings) -> bool:
        state, earlier = self._state, self._record.get("settings", {})
        changed = changes(earlier, settings.adjustable())
        if not state.update:
            # It starts afresh, so the checkpoints that remain have to be the ones it would make.
            self.folder.require_same(earlier, settings.adjustable())
        if state.update and is_finished(state, settings):
            if changed:
                raise LmkitError(
                    f"the run in {self.folder.path} is at its end, update {state.update}, "
                    f"so no change can take effect ({'; '.join(changed)}). "
                    "Raise --max-update, or choose another --save-dir"
                )
            log.info("the run in %s is finished, at update %d", self.folder.path, state.update)
            return False
        for change in changed:
            log.warning("from update %d on: %s", state.update + 1, change)
        return True

    def _announce(self, trainer: Trainer) -> None:
        task, settings = trainer.task, trainer.settings
        weights, count = list(task.bundle.model.parameters()), self.workers.world_size
        size = sum(weight.numel() for weight in weights)
        named, frozen = task.bundle.model.named_parameters(), frozen_rows(task.bundle.metadata.base)
        trained = sum(x[frozen.get(name, 0) :].numel() for name, x in named if x.requires_grad)
        part = f" ({trained:,} trained)" if trained < size else ""
        workers = f", {count} workers" if count > 1 else ""
        name, optimizer = self.config.start.arch or self.config.start.model, settings.optimizer
        log.info(f"{name}: {size:,} parameters{part}, on {self.workers.placement}{workers}")
        updates = f"{settings.updates:,} update{'s' * (settings.updates != 1)}"
        log.info(f"{task.name}: {updates} of {settings.batch}")
        schedule = f"{optimizer.lr_scheduler}, warm-up {optimizer.warmup_updates}"
        log.info(f"lr {optimizer.lr:.3g}, {schedule}; losses are in nats")
        tokens, disk = trainer.workload.tokens_after(0), amount_of_bytes(self._disk_bytes(trainer))
        log.info(f"the whole run reads about {tokens:,.0f} tokens, and takes {disk} of disk")
        if self._state.update:
            log.info("resuming from %s at update %d", self.folder.last, self._state.update)


@contextmanager
def _explaining_lack_of_memory(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise LmkitError(memory_advice(trainer.settings, trainer.workers.world_size)) from error
        raise


def _examples(task: Task, data: DataFolder, train: Columns, phase: int) -> Examples:
    if not isinstance(data, Mixture):
        return task.examples(train, phase)
    weights, folders = zip(*data.parts.values(), strict=True)
    return mixed([task.examples(each.open("train"), phase) for each in folders], list(weights))
