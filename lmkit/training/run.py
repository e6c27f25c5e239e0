"""What `pretrain` and `finetune` share: from options to a new or resumed run."""

import os
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmkit import progress
from lmkit.criteria.base import Loss
from lmkit.criteria.distillation import DistillationOptions
from lmkit.data.examples import Examples
from lmkit.data.mixture import Mixture, mixed
from lmkit.data.store import MANIFEST, Columns, DataFolder
from lmkit.errors import LmkitError
from lmkit.kernels.allocator import is_out_of_memory
from lmkit.kernels.devices import DeviceOptions, note_idle_cards, place
from lmkit.models.adapters import LoraOptions
from lmkit.models.building import family_of
from lmkit.models.bundle import Bundle, Loader
from lmkit.models.digests import WHOLE
from lmkit.models.draft import Draft
from lmkit.models.gloss import start_as_gloss
from lmkit.models.head_start import give_head_start
from lmkit.models.languages import LanguageOptions
from lmkit.models.sizes import DropoutOptions, SizeOptions, StartOptions
from lmkit.options import UserOptions, names, refuse
from lmkit.progress import log
from lmkit.registry import architectures, criteria, metrics, tasks
from lmkit.tasks.raw_data import RawData
from lmkit.tasks.roles import Trainable, trainable_tasks
from lmkit.tasks.storing import store
from lmkit.tokenization.vocabulary import VocabularyOptions
from lmkit.training import defaults, preparation
from lmkit.training.logs import require_tensorboard
from lmkit.training.memory import memory_advice
from lmkit.training.options import SETTING_GROUPS, ObjectiveOptions, SavingOptions, Settings
from lmkit.training.save_folder import INPUT_FILES, SaveFolder, changes
from lmkit.training.state import State
from lmkit.training.teacher import taught
from lmkit.training.trainer import Trainer, is_finished
from lmkit.training.validation import Validation, plan_validation
from lmkit.training.workers import Workers, join_workers

_WEIGHTS = "the content of the --model"
_SHAPE_THE_STATE = ("optimizer", "bias_correction")


def training_groups(pretraining: bool) -> list[type]:
    own = trainable_tasks(pretraining)
    losses = [criteria[name] for task in own.values() for name in task.criteria]
    losses += [kind for kind in criteria.entries().values() if own.keys() & kind.fits]
    groups = [StartOptions, SizeOptions, DropoutOptions, ObjectiveOptions]
    groups += [each.Options for each in (*own.values(), *losses)]
    groups += [LoraOptions, DistillationOptions, *SETTING_GROUPS, DeviceOptions]
    return groups if pretraining else groups + [kind.Options for kind in metrics.entries().values()]


def train(given: UserOptions, pretraining: bool, data: DataFolder | RawData, load: Loader) -> Path:
    note_idle_cards(given.take(DeviceOptions), "pretrain" if pretraining else "finetune")
    with join_workers(place(given.take(DeviceOptions))) as workers, ExitStack() as stack:
        run = Run(given, workers, load)
        if given.take(SavingOptions).tensorboard_logdir:
            workers.on_first(require_tensorboard)
        workers.on_first(lambda: stack.enter_context(run.folder.locked()))
        run.start_or_resume(pretraining, data)
    return run.folder.path


def _examples(
    task: Trainable, data: DataFolder, train: Columns, phase: int, state: State
) -> Examples:
    if isinstance(data, Mixture):
        weights, folders = zip(*data.parts.values(), strict=True)
        return mixed([task.examples(x.open("train"), phase) for x in folders], list(weights))
    examples = task.examples(train, phase)
    # The first release drew its order from an array of all the examples.
    return (
        replace(examples, sizes=np.asarray(examples.sizes))
        if state.is_from_first_release
        else examples
    )


class Run:
    def __init__(self, given: UserOptions, workers: Workers, load: Loader) -> None:
        self.given, self.workers, self._load = given, workers, load
        self.folder = SaveFolder(Path(given.take(SavingOptions).save_dir))
        self.earlier: dict[str, Any] | None = None
        self._identity: dict[str, Any] = {}
        self._objective, start = given.take(ObjectiveOptions), given.take(StartOptions)
        self._arch = start.arch and architectures.resolve(start.arch)
        self._model, self._is_fast, self._kept = start.model, start.fast, start.pretrained_layers
        self._has_paper_init = bool(start.paper_init)
        if bool(start.arch) == bool(start.model):
            raise LmkitError("give either --arch, to start from random weights, or --model")
        if start.arch or "lora_rank" not in given.values:
            context = "--arch" if start.arch else "a run without --lora-rank"
            refuse(given.among(LoraOptions), context)
        if self._kept is not None and (start.arch or "lora_rank" in given.values):
            refuse(["pretrained_layers"], "--arch" if start.arch else "a run with --lora-rank")
        self._distilling = given.take(DistillationOptions)
        if not self._distilling.teacher:
            refuse(given.among(DistillationOptions), "a run without --teacher")
        if start.model:
            unfit = given.among(SizeOptions) + ["fast"] * start.fast
            refuse(unfit, "a --model that already has weights")
            path = Path(start.model).expanduser().resolve()
            self._model = str(path) if path.exists() else start.model
            if self.folder.path.resolve() in (path, *path.parents):
                raise LmkitError(
                    f"--save-dir {self.folder.path} holds the --model; choose another --save-dir"
                )

    def identify(self, facts: dict[str, Any]) -> None:
        """Note what makes this run the run that it is, and refuse a folder that holds another."""
        self._identity |= facts
        if self.earlier:
            self.folder.require_same(self.earlier["identity"], facts)

    def _identify_model(self) -> None:
        """The model counts as the same if it has moved along with the run, or has since gone."""
        place = self._model and Path(self._model).expanduser().resolve()
        route = place and os.path.relpath(place, self.folder.path.resolve())
        self._identity |= {"model": self._model, "route_to_model": route}
        if not self.earlier or self.earlier["identity"].get("route_to_model") != route:
            self.identify({"model": self._model})

    def start_or_resume(self, pretraining: bool, data: DataFolder | RawData) -> None:
        draws_weights = self._arch if pretraining else self.given.values.get("stage") == 1
        if self._has_paper_init and not draws_weights:
            refuse(["paper_init"], "any run but `pretrain --arch` and `finetune --stage 1`")
        self.earlier = self.folder.earlier_run()
        resuming = self.folder.last.exists()
        self._identify_model()
        self.identify({"arch": self._arch, "fast": self._is_fast, "seed": self._objective.seed})
        self.identify({"pretrained_layers": self._kept, "paper_init": self._has_paper_init})
        self.given.suggested = defaults.fast_options(pretraining) if self._is_fast else {}
        for group in (SizeOptions, DropoutOptions, LoraOptions):
            self.identify(vars(self.given.take(group)))
        torch.manual_seed(self._objective.seed)
        bundle = self._starting_bundle(None if isinstance(data, RawData) else data, resuming)
        teacher = self._teacher()
        data = self._stored(data, bundle or teacher) if isinstance(data, RawData) else data
        if teacher:
            data.require_tokenizer(teacher.tokenizer, str(self._distilling.teacher))
        self.identify({f"the {name} data": data.digests.get(name) for name in ("train", "valid")})
        if bundle:
            name = self.given.values.get("model", self.folder.last)
            data.require_tokenizer(bundle.tokenizer, name, training=True)

        train = data.open("train")
        task, criterion = self._choose(pretraining, data, train, bundle)
        is_tuned = False
        if not resuming:  # A resumed run finds what is prepared here in its checkpoint.
            had_source_encoder = task.bundle.config.source_layers > 0
            is_tuned = self._prepare(task, criterion, data, train, teacher) and not pretraining
            draft = task.draft
            if pretraining and not (bundle or self._has_paper_init):
                give_head_start(draft, train["text"])
            elif draft.config.source_layers and not (had_source_encoder or self._has_paper_init):
                start_as_gloss(draft.model, draft.tokenizer, train["source"], train["target"])
        preparation.freeze(task)
        if teacher:
            task.reads_all_states = True
            criterion = taught(task, criterion, teacher, self._distilling, self.workers.placement)
        state = self.folder.read_state() if resuming else State()
        phases = [_examples(task, data, train, phase, state) for phase in range(len(task.phases))]
        earlier = self.earlier["settings"] if self.earlier else {}
        settings = defaults.resolve_settings(
            self.given, task, phases, self._arch, self.workers, state, earlier
        )
        self.identify({name: getattr(settings.optimizer, name) for name in _SHAPE_THE_STATE})
        validation = self._validation(task, criterion, data, settings)
        self.given.finish(f"this run (--task {task.name}, --criterion {task.criterion})")

        if not self._has_work(state, settings):
            return
        self._announce(task, settings, state)
        try:
            Trainer(
                task,
                criterion,
                train,
                phases,
                validation,
                settings,
                self.folder,
                self.workers,
                state,
                self.given.values,
                is_tuned,
            ).run()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise LmkitError(memory_advice(settings, self.workers.count)) from error
            raise

    def _starting_bundle(self, data: DataFolder | None, resuming: bool) -> Bundle | None:
        """A run that resumes can do without its --model, but refuses one that has changed."""
        if not resuming:
            bundle = self._load(self._model, data) if self._model else None
            self.identify({_WEIGHTS: self.workers.on_first(lambda: bundle and bundle.digest())})
            return bundle

        def present_digest() -> str | None:
            with suppress(LmkitError), progress.quiet():
                if self._model and Path(self._model).exists():
                    return self._load(self._model, data).digest()
            return None

        if self.earlier and (known := self.earlier["identity"].get(_WEIGHTS)):
            self.identify({_WEIGHTS: self.workers.on_first(present_digest) or known})
        return Bundle.open(self.folder.last)

    def _teacher(self) -> Bundle | None:
        """It is known by its weights, so that it can move."""
        name = self._distilling.teacher
        teacher = self._load(name, None) if name else None
        known = self.earlier and self.earlier["identity"].get("teacher")
        digest = teacher and teacher.digest(len(known) if known else WHOLE)
        self.identify(asdict(self._distilling) | {"teacher": digest})
        return teacher

    def _stored(self, raw: RawData, bundle: Bundle | None) -> DataFolder:
        """The data is made once, inside the save folder, and used again when the run resumes."""
        vocabulary, folder = self.given.take(VocabularyOptions), self.folder.data
        self.identify({INPUT_FILES: self.workers.on_first(raw.digest)} | asdict(vocabulary))

        def store_once() -> None:
            if not (self.earlier and (folder / MANIFEST).exists()):
                paths = [path for inputs in raw.splits.values() for path in inputs.paths]
                with self.folder.making_data(self._identity, paths):
                    store(raw, folder, bundle.tokenizer if bundle else None, vocabulary)

        self.workers.on_first(store_once)
        return DataFolder(folder)

    def _choose(
        self, pretraining: bool, data: DataFolder, train: Columns, bundle: Bundle | None
    ) -> tuple[Trainable, Loss]:
        given = self.given
        sizes, arch = given.take(SizeOptions), self._arch
        config = bundle.config if bundle else sizes.apply(architectures[str(arch)].config)
        kind = preparation.choose_task(
            self._objective.task, pretraining, data, family_of(config), bundle
        )
        draft = Draft.of(bundle) if bundle else Draft.new(config, data.tokenizer)
        earlier = draft.trained_for
        is_same = tasks.entries().get(earlier.task or "") is kind
        inherited = {name: earlier.options.get(name) for name in kind.inherited_options if is_same}
        self._choose_languages(draft, data)
        given.suggested |= kind.fast_options if self._is_fast else {}
        task = kind(given.take(kind.Options, kind.usual_options(draft) | inherited), draft)
        self.identify({"task": task.name})
        # It was once the default for three texts, and a run that began with it keeps it.
        begun_with = self.earlier and self.earlier["identity"].get("criterion")
        name = self._objective.criterion or (begun_with if begun_with == "triplet" else None)
        criterion = preparation.choose_criterion(name, task, train, given)
        self.identify(asdict(task.options) | {"criterion": task.criterion})
        self.identify(asdict(criterion.options))
        return task, criterion

    def _choose_languages(self, draft: Draft, data: DataFolder) -> None:
        if known := draft.languages:
            draft.reconfigure(**self.given.take(LanguageOptions).among(known, data.languages))
            source, target = (getattr(draft.config, name) for name in names(LanguageOptions))
            self.identify({"source_lang": source, "target_lang": target})
            log.info("it reads %s and writes %s; -s and -t choose", source, target or source)

    def _prepare(
        self,
        task: Trainable,
        criterion: Loss,
        data: DataFolder,
        train: Columns,
        teacher: Bundle | None,
    ) -> bool:
        bundle, lora = task.draft, self.given.take(LoraOptions)
        name = str(self._model) if Path(str(self._model)).exists() else bundle.origin
        base = bundle.as_base(name) if lora.lora_rank else None
        bundle.reconfigure(**self.given.take(DropoutOptions).changes(bundle.config))
        bundle.trained_for.fast |= self._is_fast
        if self._kept is not None:
            bundle.reset_blocks_after(self._kept)
        is_tuned = preparation.prepare(
            task, criterion, data, train, teacher.trained_for.labels if teacher else None
        )
        if base:
            bundle.attach_adapters(lora, base)
        return is_tuned

    def _validation(
        self, task: Trainable, criterion: Loss, data: DataFolder, settings: Settings
    ) -> Validation | None:
        if "valid" not in data.splits:
            needing = ("patience", "best_checkpoint_metric", "validate_interval_updates")
            refuse([name for name in needing if name in self.given.values], "data without --valid")
            return None
        wanted = settings.saving.best_checkpoint_metric
        validation = plan_validation(task, criterion, data, wanted, self.given, self._load)
        self.identify({"best_checkpoint_metric": validation.best_by})
        return validation

    def _has_work(self, state: State, settings: Settings) -> bool:
        changed = changes(self.earlier["settings"], settings.adjustable()) if self.earlier else []
        if self.earlier and not state.update:
            # It starts afresh, so the checkpoints that remain have to be the ones it would make.
            self.folder.require_same(self.earlier["settings"], settings.adjustable())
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
        self.workers.on_first(lambda: self.folder.record(self._identity, settings.adjustable()))
        return True

    def _announce(self, task: Trainable, settings: Settings, state: State) -> None:
        weights = list(task.bundle.model.parameters())
        size = sum(weight.numel() for weight in weights)
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        share = f" ({trained:,} trained)" if trained < size else ""
        workers = f", {self.workers.count} workers" if self.workers.count > 1 else ""
        name, optimizer = self._arch or self.given.values["model"], settings.optimizer
        log.info(f"{name}: {size:,} parameters{share}, on {self.workers.placement}{workers}")
        updates = f"{settings.updates:,} update{'s' * (settings.updates != 1)}"
        log.info(f"{task.name}: {updates} of {settings.batch}")
        schedule = f"{optimizer.lr_scheduler}, warm-up {optimizer.warmup_updates}"
        log.info(f"lr {optimizer.lr:.3g}, {schedule}; losses are in nats")
        if state.update:
            log.info("resuming from %s at update %d", self.folder.last, state.update)
