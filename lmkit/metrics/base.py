"""The base class of metrics, which take statistics from each example and summarise any set."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from lmkit.options import NoOptions

Kind = Literal["text", "label", "value", "answer", "tags", "labels", "hits"]


class Metric:
    """Scores outputs against references. A subclass supplies `keys` and `row`. Higher is better."""

    Options: ClassVar[type] = NoOptions
    compares: ClassVar[Kind] = "text"
    also_compares: ClassVar[tuple[Kind, ...]] = ()
    keys: ClassVar[tuple[str, ...]]
    """The names of its scores."""
    main: ClassVar[str] = ""
    """The score that chooses a best checkpoint, if that is not the first."""

    def __init__(self, options: Any = None) -> None:
        self.options = options or self.Options()

    def load_models(self, load: Callable[[str], Any]) -> None:
        """Called once, first. `load` gives the `LoadedModel` of a name, on the command's device."""

    def statistics(self, outputs: list[Any], references: list[list[Any]]) -> np.ndarray:
        """One row for each output, which has one or more references."""
        return np.array([self.row(*pair) for pair in zip(outputs, references, strict=True)])

    def row(self, output: Any, golds: list[Any]) -> list[float]:
        raise NotImplementedError

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        """The scores of a set of rows. By default, 100 times the mean of each column."""
        return dict(zip(self.keys, (100 * statistics.mean(0)).tolist(), strict=True))

    def notes(self) -> dict[str, str]:
        """How the scores were taken, for printing beside them."""
        return {}

    def __call__(self, outputs: list[Any], references: list[list[Any]]) -> dict[str, float]:
        return self.summarise(self.statistics(outputs, references))


def is_better_lower(name: str) -> bool:
    """Of a validation's figures, only losses, the edit rate and the calibration error are."""
    return name.endswith("loss") or name in ("ter", "calibration_error")


def f_score(matched: float, predicted: float, gold: float) -> float:
    return 2 * matched / (predicted + gold) if matched else 0.0
