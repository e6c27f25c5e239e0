"""Writes a run's figures to metrics.jsonl, to the log, and to TensorBoard if that is wanted."""

import json
import math
import os
from typing import Any

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.training.save_folder import METRICS, SaveFolder
from lmkit.training.state import State

_NOT_SHOWN = ("split", "update", "epoch", "tokens", "seconds", "smoothed_loss", "mlm_loss")
_SHORTER = {"tokens_per_second": "tokens/s"}


class Logs:
    def __init__(self, folder: SaveFolder, tensorboard: str | None, state: State) -> None:
        self._folder, self._path = folder, folder.path / METRICS
        self._board = _board(tensorboard, state.update) if tensorboard else None
        # The updates after the checkpoint will be made, and logged, again.
        if self._path.exists() and self._path.stat().st_size > state.log_bytes:
            os.truncate(self._path, state.log_bytes)

    def write(self, split: str, state: State, figures: dict[str, float]) -> None:
        place = {"split": split, "update": state.update, "epoch": state.epoch}
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        line = place | finite | {"tokens": state.tokens, "seconds": round(state.seconds, 3)}
        with self._folder.saving(), self._path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            state.log_bytes = file.tell()
        shown = [
            f"{_SHORTER.get(name, name)} {value:{',.0f' if value >= 1000 else '.4g'}}"
            for name, value in figures.items()
            if _is_shown(name, figures)
        ]
        log.info(
            "%s | update %d | epoch %d | %s", split, state.update, state.epoch, " | ".join(shown)
        )
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(f"{split}/{name}", value, state.update)
            self._board.flush()


def _is_shown(name: str, figures: dict[str, float]) -> bool:
    return name not in _NOT_SHOWN and (name == "loss" or figures[name] != figures.get("loss"))


def _board(folder: str, update: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise LmkitError("--tensorboard-logdir needs `pip install tensorboard`") from error
    return SummaryWriter(folder, purge_step=update + 1)
