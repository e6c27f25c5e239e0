"""Sends a run's figures to TensorBoard, W&B or MLflow, each in a thread of its own."""

import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

from lmkit.errors import LmkitError
from lmkit.options import flag
from lmkit.progress import log
from lmkit.training.options import SavingOptions
from lmkit.training.run_folder import RunFolder

_SECONDS_TO_FINISH = 30
_SECONDS_BEFORE_RETRYING = 60


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    first_update: int
    options: dict[str, Any]


class Tracker(ABC):
    """Figures that cannot be sent are kept, and tried again with later ones."""

    package: str
    module: str

    def __init__(self, project: str, run: TrackedRun) -> None:
        """`project` is the value of the tracker's option."""
        # A loader that is forked during an import in another thread would inherit its lock.
        self.library = import_module(self.module)
        self.project, self.run, self.name = project, run, run.folder.path.resolve().name
        self.id = run.folder.tracked_id()
        self._lines: SimpleQueue[tuple[int, dict[str, float]] | str] = SimpleQueue()
        self._has_failed = self._has_all = False
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._thread.start()

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def send(self, update: int, figures: dict[str, float]) -> None: ...

    @abstractmethod
    def end(self, outcome: str) -> None: ...

    def write(self, update: int, figures: dict[str, float]) -> None:
        self._lines.put((update, figures))

    def close(self, outcome: str) -> None:
        """`outcome` is FINISHED, KILLED or FAILED."""
        self._lines.put(outcome)
        self._thread.join(_SECONDS_TO_FINISH)
        if not self._has_all:
            log.warning("%s lacks some of the figures; all are in metrics.jsonl", self.package)

    def _send_all(self) -> None:
        unsent: list[Callable[[], None]] = [self.connect]
        retry_at = 0.0
        while True:
            if time.monotonic() >= retry_at and not self._tried(unsent):
                retry_at = time.monotonic() + _SECONDS_BEFORE_RETRYING
            if isinstance(line := self._lines.get(), str):
                self._has_all = self._tried([*unsent, partial(self.end, line)])
                return
            unsent.append(partial(self.send, *line))

    def _tried(self, calls: list[Callable[[], None]]) -> bool:
        """Makes the calls in turn, and removes those that succeed."""
        try:
            while calls:
                calls[0]()
                del calls[0]
        except Exception as error:  # A client or its server can raise anything.
            if not self._has_failed:
                reason = str(error).partition("\n")[0]
                log.warning("%s failed (%s); training goes on", self.package, reason)
            self._has_failed = True
        return not calls


class TensorBoardTracker(Tracker):
    package, module = "tensorboard", "torch.utils.tensorboard"

    def connect(self) -> None:
        self._writer = self.library.SummaryWriter(self.project, purge_step=self.run.first_update)

    def send(self, update: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, update)
        self._writer.flush()

    def end(self, outcome: str) -> None:
        self._writer.close()


class WandbTracker(Tracker):
    package = module = "wandb"

    def connect(self) -> None:
        run = self.run
        # It would otherwise take over the terminal's streams, and upload what they show.
        settings = self.library.Settings(console="off", quiet=True, login_timeout=1)
        self._run = self.library.init(
            project=self.project,
            id=self.id,
            name=self.name,
            dir=os.environ.get("WANDB_DIR", run.folder.path),
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self._run.config.update(run.options, allow_val_change=True)
        # Its own steps cannot go back, as updates do when a run resumes from a checkpoint.
        self._run.define_metric("*", step_metric="update")

    def send(self, update: int, figures: dict[str, float]) -> None:
        self._run.log({"update": update, **figures})

    def end(self, outcome: str) -> None:
        self._run.finish(exit_code=int(outcome == "FAILED"))


class MlflowTracker(Tracker):
    package = module = "mlflow"

    def connect(self) -> None:
        self._client = client = self.library.MlflowClient()
        known = client.get_experiment_by_name(self.project)
        experiment = known.experiment_id if known else client.create_experiment(self.project)
        earlier = client.search_runs([experiment], f"tags.lmkit_run = '{self.id}'")
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            return
        tags = {"lmkit_run": self.id}
        self._id = client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
        parameter = self.library.entities.Param
        client.log_batch(
            self._id, params=[parameter(*map(str, x)) for x in self.run.options.items()]
        )

    def send(self, update: int, figures: dict[str, float]) -> None:
        metric, now = self.library.entities.Metric, int(1000 * time.time())
        # It takes only these characters in a name, and a mixture's figures are named by paths.
        named = {re.sub(r"[^\w/]+|(?<=/)/", "_", name): x for name, x in figures.items()}
        self._client.log_batch(self._id, [metric(*each, now, update) for each in named.items()])

    def end(self, outcome: str) -> None:
        self._client.set_terminated(self._id, outcome)


_BY_OPTION: dict[str, type[Tracker]] = {
    "tensorboard_logdir": TensorBoardTracker,
    "wandb_project": WandbTracker,
    "mlflow_experiment": MlflowTracker,
}


def require_trackers(options: SavingOptions) -> None:
    """Called before the data is prepared, which can take long."""
    for name, kind in _BY_OPTION.items():
        if getattr(options, name) and not find_spec(kind.package):
            raise LmkitError(f"{flag(name)} needs `pip install {kind.package}`")


@contextmanager
def tracking(options: SavingOptions | None, run: TrackedRun) -> Iterator[list[Tracker]]:
    """The trackers that the options ask for. They are told how the run has ended."""
    chosen = [(kind, getattr(options, name, None)) for name, kind in _BY_OPTION.items()]
    trackers, outcome = [kind(project, run) for kind, project in chosen if project], "FAILED"
    try:
        yield trackers
        outcome = "KILLED" if run.folder.status.exists() else "FINISHED"
    except KeyboardInterrupt:
        outcome = "KILLED"
        raise
    finally:
        for tracker in trackers:
            tracker.close(outcome)
