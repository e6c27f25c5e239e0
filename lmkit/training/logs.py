"""Writes a run's figures to metrics.jsonl, to the log, and to TensorBoard if that is wanted."""

import json
import math
import os
from importlib.util import find_spec
from typing import Any

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.training.run_folder import METRICS, RunFolder
from lmkit.training.state import State

_COLUMNS = 80
_OF_TRAINING = {
    "loss": "loss",
    "lr": "lr",
    "tokens_per_second": "tokens/s",
    "share_of_peak": "share of peak",
    "peak_memory_gb": "peak GB",
    "skipped": "skipped",
}


class MetricsLogger:
    def __init__(self, folder: RunFolder, tensorboard: str | None, state: State) -> None:
        self._folder, self._path = folder, folder.path / METRICS
        self._board = _board(tensorboard, state.update) if tensorboard else None
        # The updates after the checkpoint will be made, and logged, again.
        if self._path.exists() and self._path.stat().st_size > state.log_bytes:
            os.truncate(self._path, state.log_bytes)

    def write(self, split: str, state: State, epoch: int, figures: dict[str, float]) -> None:
        place = {"split": split, "update": state.update, "epoch": epoch}
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        line = place | finite | {"tokens": state.tokens, "seconds": round(state.seconds, 3)}
        with self._folder.saving(), self._path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            state.log_bytes = file.tell()
        shown = [f"{name} {_figure(value)}" for name, value in _for_people(split, figures).items()]
        for text in _folded([split, f"update {state.update}", f"epoch {epoch}", *shown]):
            log.info(text)
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(f"{split}/{name}", value, state.update)
            self._board.flush()


def _for_people(split: str, figures: dict[str, float]) -> dict[str, float]:
    """metrics.jsonl has the rest."""
    if split == "train":
        return {label: figures[name] for name, label in _OF_TRAINING.items() if name in figures}
    repeats = ("smoothed_loss", "mlm_loss", *(x for x in figures if figures[x] == figures["loss"]))
    return {name: x for name, x in figures.items() if name == "loss" or name not in repeats}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _folded(cells: list[str]) -> list[str]:
    lines = cells[:1]
    for cell in cells[1:]:
        if len(lines[-1]) + len(cell) + 3 > _COLUMNS:
            lines.append(" " * len(cells[0]))
        lines[-1] += f" | {cell}"
    return lines


def require_tensorboard() -> None:
    """Called before the data is prepared, which can take long."""
    if not find_spec("tensorboard"):
        raise LmkitError("--tensorboard-logdir needs `pip install tensorboard`")


def _board(folder: str, update: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder, purge_step=update + 1)
