"""What a run's folder says of the run: its options, its origins and its scores."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from lmkit.checkpoints import upgrades
from lmkit.io.grid import UNSET
from lmkit.metrics.base import is_better_lower
from lmkit.training.run_folder import (
    INPUT_FILES,
    NEW_TOKENS,
    TRAIN_DATA,
    VALID_DATA,
    WEIGHTS,
    RunFolder,
)

TRAINING_LOSS = "training_loss"
"""What stands in for a score where there is no validation data."""


@dataclass(frozen=True)
class RunSummary:
    path: Path
    identity: dict[str, Any]
    given: dict[str, Any]
    """The options that the user gave."""
    options: dict[str, Any]
    """All its options, with the defaults filled in."""
    revisions: dict[str, str]
    sessions: list[dict[str, Any]]
    validation: dict[str, Any]
    """See `provenance.validation_set`."""
    is_finished: bool

    @classmethod
    def of(cls, path: Path) -> Self:
        folder = RunFolder(path)
        record = upgrades.upgrade_run_record(folder.read_record() or {})
        is_finished = folder.last.exists() and not (folder.status.exists() or folder.is_locked())
        recorded = ("identity", "given", "options", "revisions", "sessions", "validation")
        return cls(path, **{name: record[name] for name in recorded}, is_finished=is_finished)

    def value(self, option: str) -> Any:
        value = self.given.get(option, self.options.get(option))
        return tuple(value) if isinstance(value, list) else value

    @property
    def metric(self) -> str:
        """The figure that has chosen its best checkpoint."""
        return self.identity.get("best_checkpoint_metric", TRAINING_LOSS)

    @property
    def digests(self) -> dict[str, str | None]:
        """Of what it has read. That of raw files does not depend on the tokenizer."""
        find = self.identity.get
        stored = " ".join(filter(None, [find(TRAIN_DATA), find(VALID_DATA)]))
        found = {"model": find(WEIGHTS), "teacher": find("teacher"), "add_tokens": find(NEW_TOKENS)}
        return found | {"data": find(INPUT_FILES) or stored}

    @cached_property
    def figures(self) -> dict[str, float]:
        """Those of its best validation, and its last training loss."""
        folder, sign = RunFolder(self.path), -1 if is_better_lower(self.metric) else 1
        valid = [
            x for x in folder.logged("valid") if x["update"] and x.get(self.metric) is not None
        ]
        # The log alone cannot say which of two phases' losses counts.
        valid = [line for line in valid if line["update"] == folder.best_update()] or valid
        best = max(valid, key=lambda line: sign * line[self.metric], default={})
        *_, last = {}, *folder.logged("train")
        best[TRAINING_LOSS] = last.get("loss")
        return {name: x for name, x in best.items() if isinstance(x, int | float)}


def shown(value: Any) -> str:
    """An option's value, as `--sweep` takes it."""
    if isinstance(value, list | tuple):
        return ",".join(map(shown, value)) or UNSET
    return UNSET if value is None else str(value).lower() if isinstance(value, bool) else str(value)
