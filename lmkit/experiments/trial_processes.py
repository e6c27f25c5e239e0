"""Runs a sweep's trials side by side, each in a process and on a device of its own."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory

import torch

import lmkit
from lmkit import plugins
from lmkit.errors import Interrupted, LmkitError
from lmkit.progress import log, spelled_out
from lmkit.runtime.memory import gc_threshold
from lmkit.runtime.signals import catching_signals
from lmkit.training.config import TrainConfig

_SECONDS_BETWEEN_LOOKS = 0.1


def run_side_by_side(
    trials: Iterator[tuple[str, TrainConfig]], devices: list[str | None]
) -> Iterator[tuple[str, str | None]]:
    """Yields each trial's name as it ends, with any error. On a signal, all save and stop."""
    running: dict[int, _TrialProcess] = {}
    threads = max(torch.get_num_threads() // len(devices), 1)
    with TemporaryDirectory() as scratch, catching_signals() as stop:
        try:
            while not stop.signal:
                for lane, device in enumerate(devices):
                    if lane in running and running[lane].has_ended():
                        ended = running.pop(lane)
                        yield ended.name, ended.error()
                    if lane not in running and (trial := next(trials, None)):
                        running[lane] = _TrialProcess(*trial, device, threads, Path(scratch))
                if not running:
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            for process in running.values():
                process.ask_to_stop()
            for process in running.values():
                process.error()
    raise Interrupted(stop.signal)


class _TrialProcess:
    """It stops when its standard input closes, so it does not outlive a sweep that is killed."""

    def __init__(
        self, name: str, config: TrainConfig, device: str | None, threads: int, scratch: Path
    ) -> None:
        self.name, self._file = name, scratch / token_hex(8)
        flags = config.given_values() | {"device": device}
        order = [name, config.command, flags, plugins.user_dirs, log.getEffectiveLevel()]
        self._file.with_suffix(".json").write_text(json.dumps(order))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._file],
            stdin=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            start_new_session=True,  # A terminal's Ctrl-C is for the sweep, which passes it on.
        )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def error(self) -> str | None:
        """Waits for the trial's end."""
        self.ask_to_stop()
        if not (status := self._process.wait()):
            return None
        if self._file.exists():
            return self._file.read_text("utf-8")
        return f"its process was killed by signal {-status}" if status < 0 else "it has crashed"


def _run_trial(file: Path) -> None:
    """The trial's own process. It leaves any error in `file`."""

    def stop_with_the_sweep() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    name, command, flags, user_dirs, level = json.loads(file.with_suffix(".json").read_text())
    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    log.setLevel(level)
    log.addHandler(_NamingHandler(name))
    try:
        for folder in user_dirs:
            plugins.load_plugins(folder)
        with gc_threshold():
            getattr(lmkit, command)(**flags)
    except LmkitError as error:
        file.write_text(str(error), "utf-8")
        sys.exit(1)
    except Interrupted as stop:
        file.write_text(f"it was stopped by signal {stop.signal}", "utf-8")
        sys.exit(1)


class _NamingHandler(logging.StreamHandler):
    """The trials share one terminal."""

    def __init__(self, trial: str) -> None:
        super().__init__()
        self._trial = trial

    def format(self, record: logging.LogRecord) -> str:
        return f"{self._trial} | {spelled_out(record.getMessage())}"


if __name__ == "__main__":
    _run_trial(Path(sys.argv[1]))
