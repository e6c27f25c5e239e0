"""The training loop: when to update, log, validate, save and stop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from lmkit import progress
from lmkit.checkpoints.model_folder import BEST
from lmkit.criteria.base import Criterion
from lmkit.data.batching import count_updates
from lmkit.data.examples import Examples
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.engine.packing import logits_of
from lmkit.errors import Interrupted, LmkitError
from lmkit.models.adapters import frozen_rows
from lmkit.models.building import model_from_weights
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.progress import amount_of_bytes, amount_of_time, log
from lmkit.registry import criteria
from lmkit.runtime.devices import peak_memory
from lmkit.runtime.distributed import Workers
from lmkit.runtime.signals import Abandoned, StopRequest, catching_signals
from lmkit.tasks.base import Task
from lmkit.tasks.pretraining.base import Pretraining, phase_ends
from lmkit.training.controls import shortfall, verdict
from lmkit.training.data_loader import Update
from lmkit.training.divergence import LossTrend
from lmkit.training.logs import MetricsLogger
from lmkit.training.micro_batches import MicroBatches
from lmkit.training.options import Settings
from lmkit.training.parallel import ModelWithLoss, laid_out_like, unsharded
from lmkit.training.plan import DiskUse, Workload, disk_use
from lmkit.training.run_folder import RunFolder
from lmkit.training.saver import CheckpointSaver
from lmkit.training.speed import Speedometer
from lmkit.training.state import Best, LossMeter, State
from lmkit.training.status import Progress
from lmkit.training.trackers import TrackedRun, tracking
from lmkit.training.train_step import TrainStep
from lmkit.training.validation import AllWorkers, Validation

_FAILURES_BEFORE_STOPPING = 10
_UPDATES_TO_RECOVER = 500
"""A loss may spike and come back. One that stays up for so long has diverged."""


def is_finished(state: State, settings: Settings) -> bool:
    patience = settings.duration.patience
    is_at_end = state.update >= settings.updates or bool(patience and state.stalled >= patience)
    return is_at_end and not state.owes_validation


@dataclass
class Trainer:
    """The one training loop. `TrainStep` does the arithmetic of each update."""

    task: Task
    criterion: Criterion
    train: Columns
    phases: list[Examples]
    validation: Validation | None
    settings: Settings
    folder: RunFolder
    workers: Workers
    state: State
    starts_tuned: bool = False
    """The model can do the task already, so there is a score to take before the first update."""

    @cached_property
    def workload(self) -> Workload:
        return Workload(self.phases, phase_ends(self.task), self.settings)

    @cached_property
    def disk(self) -> DiskUse:
        return disk_use(self.task.bundle, self.settings, self.workload, bool(self.validation))

    def run(self, options: dict[str, Any]) -> None:
        """`options` are what trackers show of the run."""
        self.set_up_step()
        state, is_first = self.state, self.workers.is_rank_0
        self._best: Best | None = None
        if self.validation:
            read_best = partial(self.folder.read_best, self.validation.best_by, state)
            self._best = self.workers.on_rank_0(read_best)
        self._started = self._saved_at = time.monotonic()
        self._latest, self._last_gain = "", ""
        self._fitted_at = 0
        self._speed = Speedometer(self.task.bundle.model, self.workers.placement, state)
        tracked = TrackedRun(self.folder, state.update + 1, options)
        with tracking(self.settings.saving if is_first else None, tracked) as trackers:
            self._logs = MetricsLogger(self.folder, trackers, state) if is_first else None
            self._progress = Progress(
                self.workload, state.update, self.folder if is_first else None
            )
            with closing(self._progress):
                self._train()

    def set_up_step(self) -> None:
        """Puts the model and the optimiser on the device."""
        sample = self.phases[0].smallest()
        is_usual = type(self.criterion) in (criteria[name] for name in self.task.criteria)
        objective = ModelWithLoss(self.task.bundle.model, self.criterion, not is_usual)
        token = self.task.bundle.family.zero_token(self.task.tokenizer)
        is_zero = token is not None and not objective.model.embedding.weight[token].any()
        frozen = frozen_rows(self.task.bundle.metadata.base)
        self.step = TrainStep(objective, sample, self.settings, self.workers, frozen)
        if token is not None and is_zero:
            self.step.keep_at_zero(token)
        ends = phase_ends(self.task)
        self.micro_batches = MicroBatches(self.step, self.phases, ends, self.workers)
        self.micro_batches.try_each_phase()
        self.settings = self.step.settings
        if self.state.update:
            self.step.resume(self.folder.read_optimizer(), self.state)
        self.saver = CheckpointSaver(
            self.folder, self.task.bundle, self.step.optimizer, self.workers, self.step.sharded
        )

    def _train(self) -> None:
        state, settings, workers = self.state, self.settings, self.workers
        updates = self.micro_batches.updates(state, self._update)
        shown = progress.track("training", settings.updates, state.update, workers.is_rank_0)
        with closing(updates), catching_signals() as stop, shown as report, self.saver.finishing():
            if self.validation and self.starts_tuned:
                with suppress(Abandoned):
                    self._write("valid", self._figures(self.validation, stop))
            while not is_finished(state, settings):
                if not state.owes_validation:
                    self._advance(updates)
                report(state.update, self._latest)
                self._validate_and_save(stop)
                if self._should_stop(stop.signal):
                    return
        self._progress.is_finished = True
        if state.update < settings.updates:
            log.info("stopped early: %d validations in a row brought no new best", state.stalled)
        if notice := self._verdict():
            log.warning(notice)
        elif self._last_gain and not isinstance(self.task, Pretraining):
            advice = "so a higher --max-epoch may do better"
            log.warning("the last validation was the best (%s), %s", self._last_gain, advice)
        kept = self.folder.last if self._best is None else self.folder.path / BEST
        log.info("done; the model is in %s", kept)

    def _verdict(self) -> str | None:
        """If the best model is no better than its control. It may date from before a resumption."""
        if not (self.validation and self._best and self.workers.is_rank_0):
            return None
        train, valid = (list(self.folder.logged(split)) for split in ("train", "valid"))
        best = next((line for line in valid if line["update"] == self._best.update), {})
        if not (reason := shortfall(best, self.validation.size, self.task.name)):
            return None
        losses = ((lines and lines[-1].get("loss")) or math.nan for lines in (train, valid))
        return verdict(reason, self.validation.remedy, *losses)

    def _advance(self, updates: Iterator[dict[str, float]]) -> None:
        state, began = self.state, time.perf_counter()
        figures = next(updates)
        state.seconds += time.perf_counter() - began
        self._progress.advance(state.update)
        if self._progress.updates_made == 2 and state.update < self.settings.updates:
            left = amount_of_time(self._progress.seconds_left or 0)
            memory = amount_of_bytes(peak_memory(self.workers.placement.device))
            log.info(f"at this pace, the time left is {left}; peak memory so far is {memory}")
        self._latest = self._note()
        is_last = state.update == self.settings.updates
        if is_last or _divides(self.settings.saving.log_interval, state.update):
            self._log(figures)

    def _update(self, update: Update) -> dict[str, float]:
        state = self.state
        if update.phase != state.phase:
            longest = self.phases[update.phase].sizes.max()
            log.info(
                "update %d: examples are now up to %d tokens long",
                state.update + 1,
                longest,
            )
            # Losses at different lengths cannot be compared.
            state.best, state.stalled, state.trend = None, 0, LossTrend()
        until = self.task.dropout_until if isinstance(self.task, Pretraining) else 1.0
        with_dropout = round(until * self.settings.updates)
        if state.update == with_dropout:
            log.info("update %d: dropout is off from here on", state.update + 1)
        figures = self.step.update(update, state, dropout=state.update < with_dropout)
        self._speed.count(update.batches)
        if state.failing:
            log.warning("update %d skipped: its gradient is not finite", state.update)
        at_end = state.update == self.settings.updates
        if state.failing >= (2 if at_end else _FAILURES_BEFORE_STOPPING):
            raise self._diverged(f"the last {state.failing} gradients were not finite")
        if above := state.trend.updates_above:
            sign = f"the loss has risen to {state.trend.mean:.4g}, far above the last checkpoint's"
            if at_end or above >= _UPDATES_TO_RECOVER:
                raise self._diverged(sign)
            if above == 1:
                log.warning("update %d: %s; nothing is saved until it falls", state.update, sign)
        return figures

    def _diverged(self, sign: str) -> LmkitError:
        self._progress.has_diverged, is_narrow = True, self.workers.placement.precision != "fp32"
        kept = ", and the last good checkpoint stays" * self.folder.last.exists()
        return LmkitError(
            f"training has diverged by update {self.state.update}: {sign}. These weights were not "
            f"saved{kept}. Try a lower --lr or a longer warm-up" + ", or fp32" * is_narrow
        )

    def _note(self) -> str:
        loss = self.state.recent.means(self.criterion.weights).get("loss", math.nan)
        return f"loss {loss:.3f}  {self._speed.tokens_per_second:,.0f} tokens/s"

    def _log(self, figures: dict[str, float]) -> None:
        state = self.state
        losses = state.recent.means(self.criterion.weights)
        figures = losses | figures | self._speed.figures()
        self._write("train", figures | ({"skipped": state.skipped} if state.skipped else {}))
        state.recent = LossMeter()
        self._speed.reset()

    @cached_property
    def _updates_an_epoch(self) -> int:
        return count_updates(self.phases[0].sizes, self.settings.batch, self.settings.seed, 1)

    def _epoch(self) -> int:
        """As `--max-epoch` counts them, at the first phase's pace, whatever a later one's is."""
        if not self.state.phase:
            return self.state.epoch
        epoch = math.ceil(self.state.update / self._updates_an_epoch)
        return min(epoch, self.settings.duration.max_epoch or epoch)

    def _write(self, split: str, figures: dict[str, float]) -> None:
        if self._logs:
            self._logs.write(split, self.state, self._epoch(), figures, self._progress.seconds_left)

    def _validate_and_save(self, stop: StopRequest) -> None:
        state, saving = self.state, self.settings.saving
        ends_epoch = state.position == len(self.phases[state.phase])
        due = (
            state.update == self.settings.updates
            or (ends_epoch and _divides(saving.save_interval, state.epoch))
            or _divides(saving.save_interval_updates, state.update)
            or _divides(saving.keep_every, state.update)
        )
        if self.validation and (due or _divides(saving.validate_interval_updates, state.update)):
            try:
                self._validate(self.validation, stop)
            except Abandoned:
                state.owes_validation = True
                return
        state.owes_validation = False
        if due or is_finished(state, self.settings):
            self._save(bool(saving.keep_checkpoints) or _divides(saving.keep_every, state.update))

    def _should_stop(self, received: int) -> bool:
        """The workers vote, since signals and clocks differ among them."""
        now, hours = time.monotonic(), self.settings.duration.stop_time_hours
        minutes = self.settings.saving.save_interval_minutes
        out_of_time = hours is not None and now - self._started > 3600 * hours
        overdue = bool(minutes) and now - self._saved_at > 60 * minutes
        signs = bool(received), out_of_time, overdue, self.saver.has_failed
        *votes, has_failed = self.workers.all_reduce(list(map(float, signs)))
        if has_failed:
            self.saver.wait()
        if not any(votes) or is_finished(self.state, self.settings):
            return False
        saved = self._save()
        if any(votes[:2]):
            self.saver.wait()
        if saved and any(votes[:2]):
            log.info("saved at update %d; the same command continues from there", self.state.update)
        elif any(votes[:2]):
            log.warning("nothing was saved, as training seems to be diverging; try a lower --lr")
        if votes[0]:
            raise Interrupted(received or signal.SIGTERM)
        return bool(votes[1])

    def _figures(self, validation: Validation, stop: StopRequest) -> dict[str, float]:
        figures = validation.losses(self.state.phase, partial(self.step.losses, stop=stop))
        if validation.metrics and math.isfinite(figures["loss"]):
            self._fit_weights()
            figures |= validation.scores(self._loaded_model(stop))
        return figures

    def _loaded_model(self, stop: StopRequest) -> LoadedModel:
        """The model as it stands, for inference. Its weights are not packed, as they train on."""
        bundle, placement = self.task.bundle, self.workers.placement
        model = bundle.model.eval()
        if self.step.sharded:
            # Workers need different numbers of steps here, so each uses a whole copy.
            weights = {name: unsharded(each) for name, each in model.state_dict().items()}
            model = model_from_weights(weights, bundle.config, bundle.metadata.heads)
        loaded = LoadedModel(str(self.folder.path), self.task, placement)
        engine = Engine.of(
            [model], placement, [logits_of(model, placement)] if loaded.generates else []
        )
        return loaded.with_engine(replace(engine, caller=AllWorkers(self.workers, stop)))

    def _fit_weights(self) -> None:
        """No signal stops it, as a checkpoint needs it. Before any update, the model's own stay."""
        has_any = type(self.task).fit_weights is not Task.fit_weights
        if has_any and self.state.update != self._fitted_at:
            with progress.quiet():
                fitted = self.task.fit_weights(self.train, self._loaded_model(StopRequest()).engine)
            for name, values in fitted.items():
                weight = self.task.bundle.model.get_parameter(name)
                weight.copy_(laid_out_like(values, weight))
            self._fitted_at = self.state.update

    def _validate(self, validation: Validation, stop: StopRequest) -> None:
        state = self.state
        self._write("valid", figures := self._figures(validation, stop))
        if not math.isfinite(figures["loss"]) and not state.failing:
            raise self._diverged("the validation loss is not finite")
        scores = {name: value for name, value in figures.items() if math.isfinite(value)}
        self.task.bundle.metadata.lineage[-1]["validation"] = {"update": state.update, **scores}
        state.stalled, self._last_gain = state.stalled + 1, ""
        if validation.improves(value := figures.get(validation.best_by, math.nan), state.best):
            if state.best is not None and validation.is_clear_gain(value, state.best):
                self._last_gain = f"{validation.best_by} {value:.4g}, after {state.best:.4g}"
            state.best, state.stalled = value, 0
        loss = figures["loss"] if math.isfinite(figures["loss"]) else None
        best, stored = Best(state.update, state.phase, value, loss), self._best
        if math.isfinite(value) and (not stored or validation.rank(best) > validation.rank(stored)):
            self._best = best
            self._fit_weights()
            self.saver.save_model(BEST, state.update, best=best)

    def _save(self, is_kept: bool = False) -> bool:
        """While gradients keep failing or the loss is up, the earlier checkpoint is the better."""
        state = self.state
        if state.trend.updates_above or (state.failing and not is_finished(state, self.settings)):
            return False
        self.step.record_loss_scale(state)
        self._fit_weights()
        weights = self.saver.weights_at(state.update)
        if not self.workers.on_rank_0(lambda: all(x.isfinite().all() for x in weights.values())):
            raise self._diverged("some weights are not finite")
        if is_kept:
            self.saver.save_model(f"checkpoint_{state.update}", state.update, self.settings.saving)
        state.trend.note_checkpoint()
        self.saver.save_last(state)
        self._saved_at = time.monotonic()
        return True


def _divides(interval: int, number: int) -> bool:
    return interval > 0 and number % interval == 0
