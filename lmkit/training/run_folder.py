"""A run's folder: its lock, its identity and its checkpoints."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from secrets import token_hex
from typing import Any

from torch import Tensor

from lmkit.checkpoints import upgrades
from lmkit.checkpoints.model_folder import BEST, CONFIG, LAST, save_model_folder
from lmkit.checkpoints.sweep_record import SweepRecord
from lmkit.checkpoints.tensor_files import open_tensors, save_tensors
from lmkit.errors import LmkitError
from lmkit.io.files import (
    explaining_os_errors,
    is_held,
    locked,
    read_json,
    read_versioned,
    recover,
    replacing,
    write_json,
)
from lmkit.io.ownership import (
    CHECKPOINT_FILES,
    DATA_FILES,
    is_among,
    remove_own,
    require_replaceable,
)
from lmkit.models.bundle import Bundle
from lmkit.options import flag
from lmkit.training.divergence import LossTrend
from lmkit.training.shards import Shards
from lmkit.training.state import Best, LossMeter, State

FORMAT_VERSION = 1
METRICS, SHARDS = "metrics.jsonl", "optimizer"
_RUN, _STATE, _OPTIMIZER, LOCK = "run.json", "training.json", "optimizer.safetensors", ".lock"
_VALIDATION, _CHECKPOINT = "validation.json", re.compile(r"checkpoint_(best|last|\d+)")
INPUT_FILES, WEIGHTS = "the content or reading of the input files", "the content of the --model"
TRAIN_DATA, VALID_DATA, NEW_TOKENS = "the train data", "the valid data", "the list of new tokens"
"""Keys of a run's identity, as its messages name them."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.last, self.data = path, path / LAST, path / "lmkit-data"
        self.status = path / ".status.json"

    def is_run(self) -> bool:
        return (self.path / METRICS).is_file() or self.status.is_file() or self.is_locked()

    def is_locked(self) -> bool:
        """Whether a live process is training here."""
        return is_held(self.path / LOCK)

    def require_usable(self) -> None:
        if (self.path / CONFIG).exists() or self.path.is_file():
            raise LmkitError(f"--save-dir {self.path} is a model or a file; choose a new folder")
        if SweepRecord.of(self.path):
            raise LmkitError(
                f"--save-dir {self.path} holds a sweep; give its --sweep, or choose a new folder"
            )

    def data_in_sweep(self, recipe: Any) -> Path | None:
        """For a sweep's trial, the data folder of all the trials whose data has this `recipe`."""
        own = self.path.resolve()
        sweep = SweepRecord.of(own.parent)
        if not sweep or own.name not in sweep.trials or self.data.exists():
            return None
        key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
        return Path(os.path.relpath(own.parent)) / self.data.name / key

    @contextmanager
    def locked(self) -> Iterator[None]:
        """An unused new folder is removed."""
        is_new = not self.path.exists()
        self.require_usable()
        try:
            with locked(self.path / LOCK, self.path, "--save-dir"):
                for leftover in list(self.path.glob(".checkpoint_*.*")):
                    if _CHECKPOINT.fullmatch(name := leftover.stem[1:]):
                        recover(self.path / name, CHECKPOINT_FILES)
                self._require_own_files()
                yield
        finally:
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()

    def read_record(self) -> dict[str, Any] | None:
        """What lmkit has recorded here. Another program's run.json is no such thing."""
        with suppress(LmkitError):
            if (saved := read_json(self.path / _RUN)).keys() >= {"format_version", "identity"}:
                return saved
        return None

    def _require_own_files(self) -> None:
        if not self._has_checkpoints():
            for name in (_RUN, METRICS):
                require_replaceable(self.path / name, "--save-dir", self.read_record() is not None)

    def _has_checkpoints(self) -> bool:
        return self.last.exists() or (self.path / BEST).exists() or bool(self._numbered())

    def earlier_run(self) -> dict[str, Any] | None:
        """The record of a run that has left a checkpoint here."""
        if not self._has_checkpoints():
            return None
        if not (self.path / _RUN).exists():
            raise LmkitError(
                f"{self.path} holds checkpoints but no {_RUN}; choose another --save-dir"
            )
        return read_versioned(self.path / _RUN, FORMAT_VERSION)

    @contextmanager
    def making_data(self, identity: dict[str, Any], inputs: list[Path]) -> Iterator[None]:
        """Clears the way for the run's own data folder, and records that the run is its maker."""
        record = self.read_record()
        is_own = record is not None and INPUT_FILES in record["identity"]
        require_replaceable(self.data, "--save-dir", is_own)
        for path in self.data.glob("*"):
            if is_among(path, DATA_FILES):
                require_replaceable(path, "--save-dir", True, inputs=inputs)
        remove_own(self.data, DATA_FILES)
        if not record or not self._has_checkpoints():
            self.record(identity, {})
        try:
            yield
        finally:
            if not (record or self.data.exists()):
                (self.path / _RUN).unlink()

    def require_same(self, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Refuse a change to what makes this run the run that it is."""
        if changed := changes(earlier, now):
            raise LmkitError(
                f"{self.path} holds a different run ({'; '.join(changed)}). "
                "Resume it with its own options, or choose another --save-dir"
            )

    def record(self, identity: dict[str, Any], settings: dict[str, Any], **provenance: Any) -> None:
        run = {"format_version": FORMAT_VERSION, "identity": identity, "settings": settings}
        run |= provenance
        earlier = self.earlier_run() or {}
        with self.saving():
            write_json(self.path / _RUN, run | {x: earlier[x] for x in earlier.keys() & {"id"}})

    def tracked_id(self) -> str:
        """What trackers know the run by. It is made when one first asks."""
        run = read_json(self.path / _RUN)
        if "id" not in run:
            with self.saving():
                write_json(self.path / _RUN, run := run | {"id": token_hex(8)})
        return run["id"]

    def read_state(self) -> State:
        saved = read_json(self.last / _STATE)
        try:
            saved["recent"] = LossMeter(**saved["recent"])
            saved["trend"] = LossTrend(**saved.get("trend", {}))
            return State(**upgrades.upgrade_training_state(saved))
        except (KeyError, TypeError) as error:
            raise LmkitError(f"{self.last / _STATE} is damaged: {error}") from error

    def read_optimizer(self) -> Mapping[str, Tensor] | Shards:
        is_sharded = (self.last / SHARDS).is_dir()
        return Shards(self.last / SHARDS) if is_sharded else open_tensors(self.last / _OPTIMIZER)

    def logged(self, split: str) -> Iterator[dict[str, Any]]:
        """The log's lines for a split, from before any resumption cuts it back."""
        with suppress(OSError, ValueError), (self.path / METRICS).open() as file:
            yield from (line for line in map(json.loads, file) if line["split"] == split)

    def best_update(self) -> int | None:
        """That of checkpoint_best, if it has a note of it."""
        path = self.path / BEST / _VALIDATION
        return read_json(path).get("update") if path.exists() else None

    def read_best(self, metric: str, state: State) -> Best | None:
        """How checkpoint_best did, if there is one. It may be from after checkpoint_last."""
        if not (path := self.path / BEST / _VALIDATION).parent.exists():
            return None
        if not path.exists():
            lines = self.logged("valid")
            if not (
                line := upgrades.best_logged_validation(lines, metric, state.update, state.best)
            ):
                return None
            with self.saving():
                write_json(
                    path, asdict(Best(line["update"], state.phase, line[metric], line["loss"]))
                )
        try:
            return Best(**read_json(path))
        except TypeError as error:
            raise LmkitError(f"{path} is damaged: {error}") from error

    def save_model(
        self, name: str, bundle: Bundle, weights: Mapping[str, Tensor], best: Best | None = None
    ) -> None:
        with self.saving(), replacing(self.path / name, CHECKPOINT_FILES) as folder:
            save_model_folder(bundle, folder, weights)
            if best:
                write_json(folder / _VALIDATION, asdict(best))

    @staticmethod
    def write_last(
        folder: Path,
        bundle: Bundle,
        weights: Mapping[str, Tensor],
        optimizer: Mapping[str, Tensor] | None,
        state: State,
    ) -> None:
        """With no `optimizer`, the workers will add their shards."""
        save_model_folder(bundle, folder, weights)
        if optimizer is not None:
            save_tensors(optimizer, folder / _OPTIMIZER)
        write_json(folder / _STATE, asdict(state))

    def _numbered(self) -> dict[int, Path]:
        names = (re.fullmatch(r"checkpoint_(\d+)", x.name) for x in self.path.glob("checkpoint_*"))
        paths = {int(name[1]): self.path / name[0] for name in names if name}
        return {update: path for update, path in sorted(paths.items()) if (path / CONFIG).exists()}

    def kept(self, until: int | None = None) -> list[Path]:
        """The models of --keep-checkpoints, the oldest first, up to the run's present update.

        Later ones are from an attempt that the run has gone back on. One with a record of its
        state or its score is the user's copy of checkpoint_last or checkpoint_best.
        """
        if until is None and (self.last / _STATE).exists():
            until = self.read_state().update
        return [
            path
            for update, path in self._numbered().items()
            if until is None or update <= until
            if not ((path / _STATE).exists() or (path / _VALIDATION).exists())
        ]

    def keep_latest(self, count: int, update: int, every: int = 0) -> None:
        """Those at multiples of `every` stay too."""
        milestones = {x for number, x in self._numbered().items() if every and not number % every}
        for old in [path for path in self.kept(update) if path not in milestones][:-count]:
            # It is emptied in one step, so that a kill leaves no part of a model.
            with replacing(old, CHECKPOINT_FILES):
                pass
        for path in list(self.path.glob("checkpoint_[0-9]*")):
            remove_own(path, ())

    def saving(self) -> AbstractContextManager[None]:
        kept = ". The previous checkpoint is intact, and the same command resumes from it."
        return explaining_os_errors(f"save to {self.path}", kept * self.last.exists())


def changes(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return "unset" if value is None else str(value)

    # An option that the record does not have cannot have changed.
    pairs = {name: (shown(earlier[name]), shown(now[name])) for name in now if name in earlier}
    return [
        f"{name} differs" if " " in name else f"{flag(name)} was {old} and is now {new}"
        for name, (old, new) in pairs.items()
        if old != new
    ]
