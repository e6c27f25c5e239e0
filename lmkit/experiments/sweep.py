"""`--sweep`: one run for each combination of some options' values."""

import hashlib
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from lmkit.checkpoints.model_folder import DEFAULT_SAVE_DIR
from lmkit.checkpoints.sweep_record import SWEEP, SweepRecord
from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.experiments.comparison import compare
from lmkit.experiments.summary import RunSummary, shown
from lmkit.experiments.trial_processes import run_side_by_side
from lmkit.io.config_file import write_config
from lmkit.io.files import explaining_os_errors, locked
from lmkit.io.grid import Grid, parse_grid
from lmkit.io.option_names import key_of
from lmkit.io.ownership import require_replaceable
from lmkit.options import Flags, Option, flag, names
from lmkit.preprocessing.raw_data import RawData
from lmkit.progress import log
from lmkit.runtime.devices import DeviceOptions, devices_for_trials, free_unused_memory, place
from lmkit.runtime.distributed import Workers, join_workers
from lmkit.training.config import TrainConfig
from lmkit.training.options import DurationOptions
from lmkit.training.plan import Plan
from lmkit.training.provenance import BOOKKEEPING
from lmkit.training.run import train
from lmkit.training.run_folder import LOCK, RunFolder, changes

Prepare = Callable[[Flags], tuple[TrainConfig, DataFolder | RawData]]
"""Checks a run's options, and finds its data."""

_MOST_TRIALS = 1000
_LONGEST_VALUE = 32


def train_or_sweep(
    prepare: Prepare, flags: Flags, declared: Mapping[str, Option]
) -> Path | Plan | None:
    flags = {name: value for name, value in flags.items() if value is not None}
    if not (grid := parse_grid(flags.pop("sweep", ()), declared)):
        return train(*prepare(flags))
    if both := grid.keys() & flags.keys():
        raise LmkitError(f"give {flag(min(both))} or sweep it, not both")
    if (count := math.prod(map(len, grid.values()))) > _MOST_TRIALS:
        raise LmkitError(f"--sweep has {count:,} combinations, and the limit is {_MOST_TRIALS:,}")
    return Sweep(prepare, flags, grid).run()


@dataclass(frozen=True)
class Trial:
    name: str
    values: dict[str, Any]
    config: TrainConfig
    source: DataFolder | RawData


class Sweep:
    """Every trial's options are checked as it is made, so that a slip stops it before any work."""

    def __init__(self, prepare: Prepare, flags: Flags, grid: Grid) -> None:
        self._prepare, self._flags, self._grid = prepare, flags, grid
        self._devices = devices_for_trials(flags.get("device"))
        self._path = Path(flags.get("save_dir", DEFAULT_SAVE_DIR))
        # The seed varies slowest, so that a sweep that is cut short has tried every setting.
        order = sorted(grid, key=lambda name: name != "seed")
        combinations = product(*(grid[name] for name in order))
        self._trials = [self._trial(dict(zip(order, each, strict=True))) for each in combinations]
        self._config, self._runs = self._trials[0].config, dict[str, RunSummary]()

    def _trial(self, values: dict[str, Any]) -> Trial:
        name = trial_name(values)
        flags = {**self._flags, **values, "save_dir": self._path / name, "device": self._devices[0]}
        if logs := flags.get("tensorboard_logdir"):
            flags["tensorboard_logdir"] = f"{logs}/{name}"
        config, source = self._prepare({x: flags[x] for x in flags if flags[x] is not None})
        if config.model_path and config.model_path.is_relative_to(self._path.resolve()):
            raise LmkitError(f"--save-dir {self._path} holds the --model; choose another")
        return Trial(name, values, config, source)

    def run(self) -> Path | Plan | None:
        folder, config = RunFolder(self._path), self._config
        earlier = SweepRecord.of(self._path)
        if not earlier:
            folder.require_usable()
            if folder.read_record():
                raise LmkitError(f"--save-dir {self._path} holds a single run; choose a new folder")
            require_replaceable(self._path / SWEEP, "--save-dir", False)
        # Beside trials with a card each, this process has no use for one.
        device = replace(config.device, device="cpu") if self._devices[1:] else config.device
        with join_workers(place(replace(device, precision=None))) as workers, ExitStack() as stack:
            if config.saving.dry_run:
                return self._plan()
            lock = locked(self._path / LOCK, self._path, "--save-dir")
            workers.on_rank_0(lambda: stack.enter_context(lock))
            self._record = workers.on_rank_0(self._begin)
            for name, error in self._outcomes(workers):
                workers.on_rank_0(partial(self._note, name, error))
            workers.on_rank_0(self._conclude)
        return self._path

    def _begin(self) -> SweepRecord:
        """Trials that an earlier command has run stay a part of the sweep."""
        record = SweepRecord.of(self._path) or SweepRecord()
        has_run = [name for name in record.trials if RunFolder(self._path / name).last.exists()]
        flags, declared = self._common_options(), self._config.declared
        # Each trial checks its own files, and may be given longer to run.
        free = {*BOOKKEEPING, *names(DurationOptions, DeviceOptions)}
        shaping = {x: flags[x] for x in flags if x not in free and not declared[x].path}
        if has_run:
            self._require_same(record.options, record.trials[has_run[0]], shaping)
        own = {trial.name: trial.values for trial in self._trials}
        record.trials = {name: record.trials[name] for name in has_run if name not in own} | own
        record.options, record.errors, record.is_finished = shaping, {}, False
        grid = {
            name: list({shown(x[name]): x[name] for x in record.trials.values()}.values())
            for name in self._grid
        }
        again = f"lmkit {self._config.command} --config THIS_FILE --save-dir NEW_FOLDER"
        with explaining_os_errors(f"save to {self._path}"):
            record.save(self._path)
            flags["sweep"], remarks = grid, [f"To repeat this sweep: {again}"]
            write_config(self._path, flags, self._config.declared, remarks, {})
        return record

    def _require_same(self, earlier: Flags, swept: Iterable[str], now: Flags) -> None:
        both = dict.fromkeys([*earlier, *now])
        changed = changes(both | dict(earlier), both | dict(now))
        if set(swept) != self._grid.keys():
            changed = [f"it is over {' and '.join(map(flag, swept))}"]
        if changed:
            raise LmkitError(
                f"{self._path} holds a different sweep ({'; '.join(changed)}). "
                "Resume it with its own options, or choose another --save-dir"
            )

    def _common_options(self) -> dict[str, Any]:
        """The user's options but for those that vary, as the sweep's config file has them."""
        checked, own = self._config.given_values(), {*self._flags, "data"} - {"stop_time_hours"}
        flags = {name: checked[name] for name in checked if name in own - self._grid.keys()}
        # Each trial has these in a form of its own.
        return flags | {x: str(self._flags[x]) for x in own & {"device", "tensorboard_logdir"}}

    def _in_time(self, workers: Workers) -> Iterator[Trial]:
        """The trials, each with what is left of the sweep's --stop-time-hours."""
        hours, began = self._config.duration.stop_time_hours, time.monotonic()
        has_worked = False
        for number, trial in enumerate(self._trials, 1):
            if hours is not None:
                left = workers.on_rank_0(lambda: hours - (time.monotonic() - began) / 3600)
                if left <= 0 and has_worked:
                    return
                has_worked |= not RunSummary.of(self._path / trial.name).is_finished
                flags = {**trial.config.flags, "stop_time_hours": max(left, 0)}
                trial = replace(trial, config=TrainConfig.of(flags, trial.config.pretraining))
            log.info("trial %d of %d: %s", number, len(self._trials), trial.name)
            yield trial

    def _outcomes(self, workers: Workers) -> Iterable[tuple[str, str | None]]:
        """Each trial's name as it ends, with its error if it has one."""
        trials = self._in_time(workers)
        if self._devices[1:]:
            return run_side_by_side(((x.name, x.config) for x in trials), self._devices)
        return ((trial.name, _run_here(trial, workers)) for trial in trials)

    def _note(self, name: str, error: str | None) -> None:
        record = self._record
        if error:
            record.errors[name] = error
            log.warning("the trial %s has failed: %s", name, error)
        unread = {name, *record.trials.keys() - self._runs.keys()}
        self._runs |= {each: RunSummary.of(self._path / each) for each in unread}
        runs = [self._runs[each] for each in record.trials]
        best = compare(runs).best_run
        record.best = best.name if best else None
        record.is_finished = all(run.is_finished or run.path.name in record.errors for run in runs)
        with explaining_os_errors(f"save to {self._path}"):
            record.save(self._path)

    def _conclude(self) -> None:
        record, errors = self._record, self._record.errors
        if not record.is_finished:
            log.info("the sweep is unfinished; the same command continues it")
        elif record.best:
            log.info("the best run is %s", self._path / record.best)
        elif obstacle := compare([*self._runs.values()]).obstacle:
            log.warning("the sweep has no best run, as %s", obstacle)
        if len(errors) < len(record.trials):
            log.info("`lmkit inspect %s` compares the settings", self._path)
        if errors:
            name, error = next(iter(errors.items()))
            count = f"{len(errors)} of {len(self._trials)} trials failed"
            raise LmkitError(f"{count}; {'the first is ' * (len(errors) > 1)}{name}: {error}")

    def _plan(self) -> Plan | None:
        """Trials that differ only in their rate and seed cost the same, unless they have begun."""
        measured, plans = dict[str, Any](), list[Plan]()
        log.info("measuring a trial of each kind; the plan is for all %d", len(self._trials))
        for trial in self._trials:
            rest = {name: x for name, x in trial.values.items() if name not in ("lr", "seed")}
            key = trial.name if (self._path / trial.name).exists() else repr(rest)
            if key not in measured:
                measured[key] = train(trial.config, trial.source)
            plans.append(measured[key])
        if not (first := plans[0]):  # Only torchrun's first worker gets plans.
            return None
        options = {
            name: value
            for name, value in first.options.items()
            if name not in self._grid and all(x.options.get(name) == value for x in plans)
        }
        grid = [f"{key_of(name)}={','.join(map(shown, x))}" for name, x in self._grid.items()]
        rounds = math.ceil(len(plans) / len(self._devices))
        return Plan(
            parameters=max(plan.parameters for plan in plans),
            updates=sum(plan.updates for plan in plans),
            tokens=sum(plan.tokens for plan in plans),
            seconds=sum(plan.seconds for plan in plans) * rounds / len(plans),
            memory_bytes=max(plan.memory_bytes for plan in plans),
            disk_bytes=sum(plan.disk_bytes for plan in plans),
            options=options | {"save_dir": str(self._path), "sweep": " ".join(grid)},
        )


def _run_here(trial: Trial, workers: Workers) -> str | None:
    try:
        train(trial.config, trial.source)
    except LmkitError as error:
        return str(error)
    except Exception as error:
        if workers.world_size > 1:  # The other workers may not have met it.
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        free_unused_memory()
    return None


def trial_name(values: Flags) -> str:
    """Such as lr=0.001,seed=2. It does not depend on the order or the spelling of the flags."""

    def as_name(value: Any) -> str:
        text = shown(value)
        plain = re.sub(r"[^\w.+-]+", "_", text.rstrip("/").rpartition("/")[2].replace(",", "+"))
        if plain == text.replace(",", "+") and len(plain) <= _LONGEST_VALUE:
            return plain
        return f"{plain[:_LONGEST_VALUE]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"

    order = sorted(values, key=lambda name: (name == "seed", name))
    return ",".join(f"{key_of(name)}={as_name(values[name])}" for name in order)
