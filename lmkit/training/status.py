"""How far a run is, and how long it has to go: for its log, and for `lmkit inspect`."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from lmkit.errors import LmkitError
from lmkit.io.files import read_json, write_json
from lmkit.progress import amount_of_time
from lmkit.training.plan import Workload
from lmkit.training.run_folder import RunFolder

_SECONDS_BETWEEN_NOTES = 2


@dataclass(frozen=True)
class Status:
    """It lies in the save folder until the run is finished."""

    update: int
    updates: int
    seconds_left: float | None
    time: float
    has_diverged: bool


class Progress:
    """Judges the time left by the pace since this process began, validations and saves included."""

    is_finished = has_diverged = False

    def __init__(self, workload: Workload, update: int, folder: RunFolder | None) -> None:
        """Only the worker that is given the `folder` keeps the status there."""
        self._workload, self._folder = workload, folder
        self._first, self._start, self._noted = update, (update, time.monotonic()), 0.0
        self._update, self._first_pace = update, 0.0
        self.note()

    def advance(self, update: int) -> None:
        self._update = update
        if update == self._first + 1:  # It is slow, as kernels are chosen and compiled.
            self._first_pace, self._start = self._pace(), (update, time.monotonic())
        if time.monotonic() - self._noted > _SECONDS_BETWEEN_NOTES:
            self.note()

    @property
    def updates_made(self) -> int:
        return self._update - self._first

    @property
    def seconds_left(self) -> float | None:
        return (
            self._pace() * self._workload.tokens_after(self._update) if self.updates_made else None
        )

    def _pace(self) -> float:
        (update, began), tokens = self._start, self._workload.tokens_after
        made = tokens(update) - tokens(self._update)
        return (time.monotonic() - began) / made if made else self._first_pace

    def note(self) -> None:
        self._noted = time.monotonic()
        if self._folder:
            place = self._update, sum(self._workload.updates_after(0)), self.seconds_left
            status = Status(*place, time.time(), self.has_diverged)
            with suppress(OSError):  # The next checkpoint will tell of a full disk.
                write_json(self._folder.status, asdict(status))

    def close(self) -> None:
        if not self.is_finished:
            self.note()
        elif self._folder:
            self._folder.status.unlink(missing_ok=True)


def describe_status(folder: RunFolder) -> str | None:
    """None for a run that is finished."""
    is_alive = folder.is_locked()
    try:
        status = Status(**read_json(folder.status))
    except (LmkitError, TypeError):
        return "running, and not yet at its first update" if is_alive else None
    place = f"update {status.update:,} of {status.updates:,} ({status.update / status.updates:.0%})"
    age = amount_of_time(max(time.time() - status.time, 0))
    if is_alive:
        left = f", about {amount_of_time(x)} left" if (x := status.seconds_left) is not None else ""
        return f"running, at {place}{left}; last heard from {age} ago"
    saved = folder.read_state().update if folder.last.exists() else 0
    if status.has_diverged:
        return f"diverged {age} ago, at {place}; give a lower --lr to go on from update {saved:,}"
    return f"stopped {age} ago, at {place}; the same command continues from update {saved:,}"
