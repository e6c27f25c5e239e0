"""What `pretrain` and `finetune` share: from options to a new or resumed run."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lmkit.commands.preprocess import schema_of
from lmkit.criteria.base import Criterion
from lmkit.data.examples import Examples
from lmkit.data.store import Columns, DataFolder
from lmkit.devices import DeviceOptions, Placement, is_out_of_memory, place
from lmkit.errors import LmkitError, unknown
from lmkit.interop.locate import load_bundle
from lmkit.models.bundle import Bundle
from lmkit.models.choice import DropoutOptions, SizeOptions, StartOptions
from lmkit.options import Given, refuse
from lmkit.registry import architectures, criteria, families, metrics, tasks
from lmkit.tasks.base import Task
from lmkit.tasks.pretraining import TEXT
from lmkit.training import defaults
from lmkit.training.options import (
    BatchOptions,
    DurationOptions,
    ObjectiveOptions,
    OptimizerOptions,
    SavingOptions,
    ScaleOptions,
    Settings,
)
from lmkit.training.save_folder import SaveFolder, changes
from lmkit.training.state import State
from lmkit.training.trainer import Trainer, Validation, is_finished
from lmkit.training.workers import Workers, join_workers

log = logging.getLogger(__name__)

FindData = Callable[["Run", Bundle | None], DataFolder]
"""Takes the run, and its model unless that starts from random weights."""


def training_groups(pretraining: bool) -> list[type]:
    own = [task for task in tasks.entries().values() if task.pretraining == pretraining]
    losses = [criteria[name] for task in own for name in task.criteria]
    return [
        *(StartOptions, SizeOptions, DropoutOptions, ObjectiveOptions),
        *(each.Options for each in (*own, *losses)),
        *(
            DurationOptions,
            BatchOptions,
            OptimizerOptions,
            SavingOptions,
            DeviceOptions,
            ScaleOptions,
        ),
    ]


def train(given: Given, pretraining: bool, find_data: FindData) -> Path:
    placement = place(given.take(DeviceOptions))
    with join_workers(placement.device) as workers, ExitStack() as stack:
        run = Run(given, pretraining, placement, workers)
        workers.on_first(lambda: stack.enter_context(run.folder.locked()))
        run.carry_out(find_data)
    return run.folder.path


class Run:
    def __init__(
        self, given: Given, pretraining: bool, placement: Placement, workers: Workers
    ) -> None:
        self.given, self.pretraining, self.placement, self.workers = (
            given,
            pretraining,
            placement,
            workers,
        )
        self.start, self.objective = given.take(StartOptions), given.take(ObjectiveOptions)
        self.sizes, self.dropouts = given.take(SizeOptions), given.take(DropoutOptions)
        self.saving = given.take(SavingOptions)
        self.folder = SaveFolder(Path(self.saving.save_dir))
        self.earlier: dict[str, Any] | None = None
        self.identity: dict[str, Any] = {}
        if bool(self.start.arch) == bool(self.start.model):
            raise LmkitError("give either --arch, to start from random weights, or --model")
        self.arch = self.start.arch and architectures.resolve(self.start.arch)
        self.origin = self.start.model
        if self.origin:
            refuse(given.among(SizeOptions), "a --model that already has weights")
            if (path := Path(self.origin).expanduser()).exists():
                self.origin = str(path.resolve())
            if self.folder.path.resolve() in (path.resolve(), *path.resolve().parents):
                raise LmkitError(
                    f"--save-dir {self.folder.path} holds the --model; choose another --save-dir"
                )

    def identify(self, facts: dict[str, Any]) -> None:
        """Note what makes this run the run that it is, and refuse a folder that holds another."""
        self.identity |= facts
        if self.earlier:
            self.folder.require_same(self.earlier["identity"], facts)

    def carry_out(self, find_data: FindData) -> None:
        self.earlier = self.folder.earlier_run()
        resuming = self.folder.last.exists()
        self.identify({"arch": self.arch, "model": self.origin, "seed": self.objective.seed})
        self.identify(asdict(self.sizes) | asdict(self.dropouts))
        torch.manual_seed(self.objective.seed)
        bundle = Bundle.load(self.folder.last) if resuming else None
        if not bundle and self.start.model:
            bundle = load_bundle(self.start.model)
        data = find_data(self, bundle)
        self.identify(
            {f"the {split} data": data.digests.get(split) for split in ("train", "valid")}
        )
        train = data.open("train")
        if bundle and self.start.model:
            data.require_tokenizer(bundle.tokenizer, self.start.model)
        task, criterion = self._objective(data, bundle)
        if not resuming:
            self._prepare(task, criterion, train)
        phases = [task.examples(train, phase) for phase in range(len(task.phases))]
        settings = self._settings(task, phases)
        validation = self._validation(task, criterion, data)
        self.given.finish(
            f"--task {self.identity['task']} with --criterion {self.identity['criterion']}"
        )

        state = self.folder.read_state() if resuming else State()
        if self._has_work(state, settings):
            trainer = Trainer(
                task,
                criterion,
                phases,
                validation,
                settings,
                self.folder,
                self.placement,
                self.workers,
                state,
            )
            self._announce(task, settings, state)
            try:
                trainer.run()
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise LmkitError(
                        defaults.memory_advice(settings, self.workers.count)
                    ) from error
                raise

    def _objective(self, data: DataFolder, bundle: Bundle | None) -> tuple[Task, Criterion]:
        config = bundle.config if bundle else self.sizes.apply(architectures[str(self.arch)].config)
        name = tasks.resolve(self.objective.task or self._usual_task(data, bundle, config.family))
        kind = tasks[name]
        if kind.pretraining != self.pretraining:
            raise LmkitError(
                f"--task {name} belongs to `lmkit {'pretrain' if kind.pretraining else 'finetune'}`"
            )
        if kind.schema is not schema_of(data.task):
            raise LmkitError(
                f"{data.path} was made for --task {data.task}; "
                f"run `lmkit preprocess --task {name}` to make data for {name}"
            )
        options = self.given.take(kind.Options)
        self.identify({"task": name} | asdict(options))
        task = kind(options, bundle or Bundle.new(config, data.tokenizer))
        fitting = task.fitting_criteria()
        loss = criteria.resolve(self.objective.criterion or fitting[0])
        if loss not in fitting:
            raise LmkitError(
                f"--criterion {loss} does not fit this task and model; choose from: {', '.join(fitting)}"
            )
        loss_options = self.given.take(criteria[loss].Options)
        self.identify({"criterion": loss} | asdict(loss_options))
        return task, criteria[loss](loss_options, task.readout)

    def _usual_task(self, data: DataFolder, bundle: Bundle | None, family: str) -> str:
        if self.pretraining:
            trained_for = bundle and bundle.purpose.task
            return (
                trained_for
                if trained_for and tasks[trained_for].pretraining
                else families[family].objective
            )
        if data.task == TEXT:
            raise LmkitError(
                f"{data.path} holds a corpus for `lmkit pretrain`; name labelled files with --train"
            )
        return data.task

    def _prepare(self, task: Task, criterion: Criterion, train: Columns) -> None:
        bundle, purpose = task.bundle, task.bundle.purpose
        bundle.reconfigure(**self.dropouts.changes(bundle.config))
        labels = purpose.labels
        task.prepare(train)
        heads = task.heads() | ({"vocabulary": 0} if criterion.needs_vocabulary else {})
        relabelled = tuple(
            name for name in heads if name != "vocabulary" and labels != purpose.labels
        )
        bundle.use_heads(heads, afresh=relabelled)
        purpose.task, purpose.options = self.identity["task"], asdict(task.options)

    def _settings(self, task: Task, phases: list[Examples]) -> Settings:
        given, model, seed = self.given, task.bundle.model, self.objective.seed
        duration, scale = given.take(DurationOptions), given.take(ScaleOptions)
        batches = given.take(BatchOptions)
        paper = defaults.paper_values(
            task, bool(self.arch), architectures[self.arch].training if self.arch else {}
        )
        sizes, longest = phases[0].sizes, max(int(phase.sizes.max()) for phase in phases)
        on_cpu = self.placement.device.type == "cpu"
        fitting = defaults.fitting_tokens(
            model, longest, self.placement.memory(), on_cpu, scale.checkpoint_activations
        )
        # Workers may differ in memory, but must divide an update alike.
        fitting = min(self.workers.gather(fitting))
        batch = defaults.batch_size(
            batches, paper, sizes, model.config, self.workers.count, fitting
        )
        if batches.max_tokens and longest > batches.max_tokens:
            log.warning(
                "examples longer than --max-tokens (up to %d) get a batch of their own", longest
            )
        updates = defaults.total_updates(duration, paper, task.pretraining, sizes, batch, seed)
        optimizer = defaults.optimizer_options(given, paper, updates)
        self.identify({"bias_correction": optimizer.bias_correction})
        self.adjustable = asdict(duration) | asdict(batches) | asdict(optimizer)
        del self.adjustable["stop_time_hours"]
        return Settings(seed, updates, batch, duration, optimizer, self.saving, scale)

    def _validation(self, task: Task, criterion: Criterion, data: DataFolder) -> Validation | None:
        if "valid" not in data.splits:
            needing = ("patience", "best_checkpoint_metric", "validate_interval_updates")
            refuse([name for name in needing if name in self.given.values], "data without --valid")
            return None
        columns = data.open("valid")
        phases = [task.examples(columns, phase) for phase in range(len(task.phases))]
        terms = [
            "loss",
            *criterion.counts(phases[0].batch(0, 0, phases[0].sizes.argmin(keepdims=True))),
        ]
        usable = [metrics[name] for name in task.metrics]
        usable += [kind for kind in metrics.entries().values() if kind.compares == task.compares]
        scores = {key: kind for kind in reversed(usable) for key in kind.keys}
        best_by = self.saving.best_checkpoint_metric or (
            usable[0].keys[0] if task.metrics else "loss"
        )
        if best_by not in scores and best_by not in terms:
            if best_by not in metrics.entries() or metrics[best_by] not in usable:
                raise unknown("--best-checkpoint-metric", best_by, [*terms, *scores])
            best_by = metrics[best_by].keys[0]
        self.identify({"best_checkpoint_metric": best_by})
        taken = dict.fromkeys(
            [*usable[: len(task.metrics)], *([scores[best_by]] if best_by in scores else [])]
        )
        return Validation(columns, phases, [kind() for kind in taken], best_by)

    def _has_work(self, state: State, settings: Settings) -> bool:
        changed = changes(self.earlier["settings"], self.adjustable) if self.earlier else []
        if state.update and is_finished(state, settings):
            if changed:
                raise LmkitError(
                    f"the run in {self.folder.path} is at its end, update {state.update}, so no change "
                    f"can take effect ({'; '.join(changed)}). Raise --max-update, or choose another --save-dir"
                )
            log.info("the run in %s is finished, at update %d", self.folder.path, state.update)
            return False
        for change in changed:
            log.warning("from update %d on: %s", state.update + 1, change)
        self.workers.on_first(lambda: self.folder.record(self.identity, self.adjustable))
        return True

    def _announce(self, task: Task, settings: Settings, state: State) -> None:
        weights = list(task.bundle.model.parameters())
        size, trained = (
            sum(w.numel() for w in weights if w.requires_grad or every) for every in (True, False)
        )
        share = f" ({trained:,} trained)" if trained < size else ""
        workers = f", {self.workers.count} workers" if self.workers.count > 1 else ""
        log.info(
            f"{self.arch or self.start.model}: {size:,} parameters{share}, on {self.placement}{workers}"
        )
        optimizer = settings.optimizer
        log.info(
            f"{self.identity['task']}: {settings.updates:,} updates of {settings.batch}; lr {optimizer.lr:.3g}, "
            f"{optimizer.lr_scheduler}, warm-up {optimizer.warmup_updates}; losses are in nats"
        )
        if state.update:
            log.info("resuming from %s at update %d", self.folder.last, state.update)
