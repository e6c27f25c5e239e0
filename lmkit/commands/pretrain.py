"""Train a model on plain text."""

from os import PathLike
from pathlib import Path
from typing import Any

from lmkit.loading.locate import load_bundle, open_data
from lmkit.options import UserOptions
from lmkit.training.run import train, training_groups


def option_groups() -> list[type]:
    return training_groups(pretraining=True)


def pretrain(data: str | PathLike[str] | None = None, **options: Any) -> Path:
    """Takes a data folder and the options of `lmkit pretrain`, and returns the save folder."""
    given = UserOptions(options)
    return train(given, True, open_data(data, given), load_bundle)
