"""Train a model on plain text."""

from os import PathLike
from pathlib import Path
from typing import Any

from lmkit.commands.preprocess import DEFAULT_DATA
from lmkit.commands.training import train, training_groups
from lmkit.data.store import DataFolder
from lmkit.options import Given


def option_groups() -> list[type]:
    return training_groups(pretraining=True)


def pretrain(data: str | PathLike[str] | None = None, **options: Any) -> Path:
    """Takes a data folder and the options of `lmkit pretrain`, and returns the save folder."""
    folder = DataFolder(Path(data or DEFAULT_DATA))
    return train(Given(options), True, lambda run, bundle: folder)
