"""Train a model on plain text."""

from functools import partial
from os import PathLike, fspath
from typing import Any

from lmkit.checkpoints.loading import DEFAULT_DATA, open_data
from lmkit.data.mixture import Mixture, parse_mixture
from lmkit.data.store import DataFolder
from lmkit.experiments.sweep import train_or_sweep
from lmkit.io.configurable import configurable
from lmkit.options import Flags, by_name, parse_flags
from lmkit.training.config import DATA, TrainConfig, training_groups


def option_groups() -> list[type]:
    return training_groups(pretraining=True)


@configurable(option_groups, DATA)
def pretrain(data: str | PathLike[str] | None = None, **options: Any) -> Any:
    """Takes the options of `lmkit pretrain`. Returns the save folder, or a dry run's `Plan`."""
    flags = {"data": data, **parse_flags(options, option_groups(), "pretrain")}
    return train_or_sweep(_prepared, flags, by_name(option_groups(), DATA))


def _prepared(flags: Flags) -> tuple[TrainConfig, DataFolder]:
    data = fspath(flags.get("data") or DEFAULT_DATA)
    config = TrainConfig.of({**flags, "data": data}, pretraining=True)
    weights, opened = parse_mixture(data), partial(open_data, languages=config.languages)
    return config, Mixture(weights, opened) if weights else opened(data)
