"""Train a model on plain text."""

from os import PathLike
from pathlib import Path
from typing import Any

from lmkit.commands.training import train, training_groups
from lmkit.interop.locate import open_data
from lmkit.options import Given


def option_groups() -> list[type]:
    return training_groups(pretraining=True)


def pretrain(data: str | PathLike[str] | None = None, **options: Any) -> Path:
    """Takes a data folder and the options of `lmkit pretrain`, and returns the save folder."""
    given = Given(options)
    return train(given, True, open_data(data, given))
