"""A metric takes statistics from each example, and turns any set of those into scores."""

from typing import Any, ClassVar, Literal

import numpy as np

from lmkit.models.bundle import Loader
from lmkit.options import NoOptions, UserOptions

Kind = Literal["text", "label", "value", "answer", "tags", "labels", "hits"]


class Metric:
    """Higher is better for every score."""

    Options: ClassVar[type] = NoOptions
    compares: ClassVar[Kind] = "text"
    keys: ClassVar[tuple[str, ...]]
    """The names of its scores."""
    main: ClassVar[str] = ""
    """The score that chooses a best checkpoint, if that is not the first."""

    def __init__(self, options: Any = None, device: str | None = None) -> None:
        """`device` is for a metric that runs a model."""
        self.options = options or self.Options()

    def load_models(self, load: Loader, device: str | None) -> None:
        """Called once, before any statistics are taken."""

    def statistics(self, outputs: list[Any], references: list[list[Any]]) -> np.ndarray:
        """One row for each output, which has one or more references."""
        return np.array([self.row(*pair) for pair in zip(outputs, references, strict=True)])

    def row(self, output: Any, golds: list[Any]) -> list[float]:
        raise NotImplementedError

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        """Unless a metric says otherwise, its statistics are its scores, from 0 to 1."""
        return dict(zip(self.keys, (100 * statistics.mean(0)).tolist(), strict=True))

    def notes(self) -> dict[str, str]:
        """How the scores were taken, for printing beside them."""
        return {}

    def __call__(self, outputs: list[Any], references: list[list[Any]]) -> dict[str, float]:
        return self.summarise(self.statistics(outputs, references))


def make_metric(kind: type[Metric], given: UserOptions, load: Loader) -> Metric:
    metric = kind(given.take(kind.Options), device := given.take_one("device"))
    metric.load_models(load, device)
    return metric


def f_score(matched: float, predicted: float, gold: float) -> float:
    return 2 * matched / (predicted + gold) if matched else 0.0
