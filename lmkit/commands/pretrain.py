"""Train a model on plain text."""

from functools import partial
from os import PathLike, fspath
from typing import Any

from lmkit.checkpoints.loading import open_data
from lmkit.data.mixture import Mixture, parse_mixture
from lmkit.options import parse_flags
from lmkit.training.config import TrainConfig, training_groups
from lmkit.training.run import train


def option_groups() -> list[type]:
    return training_groups(pretraining=True)


def pretrain(data: str | PathLike[str] | None = None, **options: Any) -> Any:
    """Takes the options of `lmkit pretrain`. Returns the save folder, or a dry run's `Plan`."""
    config = TrainConfig.of(parse_flags(options, option_groups(), "pretrain"), pretraining=True)
    weights = parse_mixture(fspath(data)) if data else None
    opened = partial(open_data, languages=config.languages)
    return train(config, Mixture(weights, opened) if weights else opened(data))
