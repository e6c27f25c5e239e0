"""sweep.json, which makes a folder a sweep: its trials, and which of them did best."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lmkit.errors import LmkitError
from lmkit.io.files import read_json, read_versioned, write_json
from lmkit.options import names
from lmkit.progress import log

FORMAT_VERSION = 1
SWEEP = "sweep.json"


@dataclass
class SweepRecord:
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each subfolder's name, and its values of the options that vary."""
    options: dict[str, Any] = field(default_factory=dict)
    """The user's other options, as far as they decide what the trials learn."""
    errors: dict[str, str] = field(default_factory=dict)
    """Why a trial has failed."""
    best: str | None = None
    is_finished: bool = False

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """None if the folder is no sweep. Another program's sweep.json does not make it one."""
        keys: set[str] = set()
        with suppress(LmkitError):
            keys = set(read_json(folder / SWEEP))
        if not keys >= {"format_version", *names(cls)}:
            return None
        saved = read_versioned(folder / SWEEP, FORMAT_VERSION)
        return cls(**{name: saved[name] for name in names(cls)})

    def save(self, folder: Path) -> None:
        write_json(folder / SWEEP, {"format_version": FORMAT_VERSION} | asdict(self))

    def best_run(self, folder: Path) -> Path:
        if not self.best:
            raise LmkitError(
                f"the sweep {folder} has no best run; `lmkit inspect {folder}` says why. "
                "Name one of its subfolders instead"
            )
        if not self.is_finished:
            log.warning("the sweep %s is unfinished, so a better run may yet come", folder)
        return folder / self.best
