"""Writes a run's figures to metrics.jsonl, to the log, and to any trackers."""

import json
import math
import os
import shutil

from lmkit.progress import amount_of_time, log
from lmkit.training.run_folder import METRICS, RunFolder
from lmkit.training.state import State
from lmkit.training.trackers import Tracker

_FEWEST_COLUMNS = 80
_OF_TRAINING = {
    "loss": "loss",
    "lr": "lr",
    "tokens_per_second": "tokens/s",
    "share_of_peak": "share of peak",
    "peak_memory_gb": "peak GB",
    "skipped": "skipped",
}


class MetricsLogger:
    def __init__(self, folder: RunFolder, trackers: list[Tracker], state: State) -> None:
        self._folder, self._path, self._trackers = folder, folder.path / METRICS, trackers
        # The updates after the checkpoint will be made, and logged, again.
        if self._path.exists() and self._path.stat().st_size > state.log_bytes:
            os.truncate(self._path, state.log_bytes)

    def write(
        self, split: str, state: State, epoch: int, figures: dict[str, float], left: float | None
    ) -> None:
        """`left` is the run's time left, in seconds."""
        place = {"split": split, "update": state.update, "epoch": epoch}
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        line = place | finite | {"tokens": state.tokens, "seconds": round(state.seconds, 3)}
        with self._folder.saving(), self._path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            state.log_bytes = file.tell()
        shown = [f"{name} {_figure(value)}" for name, value in _for_people(split, figures).items()]
        # Where a line is folded, the loss and the time left are in its first part.
        shown[1:1] = [] if left is None else [f"{amount_of_time(left)} left"]
        for text in _folded([split, f"update {state.update}", f"epoch {epoch}", *shown]):
            log.info(text)
        for tracker in self._trackers:
            tracker.write(state.update, {f"{split}/{name}": x for name, x in figures.items()})


def _for_people(split: str, figures: dict[str, float]) -> dict[str, float]:
    """metrics.jsonl has the rest."""
    if split == "train":
        return {label: figures[name] for name, label in _OF_TRAINING.items() if name in figures}
    repeats = ("smoothed_loss", "mlm_loss", *(x for x in figures if figures[x] == figures["loss"]))
    return {name: x for name, x in figures.items() if name == "loss" or name not in repeats}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _folded(cells: list[str]) -> list[str]:
    lines, width = cells[:1], max(shutil.get_terminal_size().columns, _FEWEST_COLUMNS)
    for cell in cells[1:]:
        if len(lines[-1]) + len(cell) + 3 > width:
            lines.append(" " * len(cells[0]))
        lines[-1] += f" | {cell}"
    return lines
