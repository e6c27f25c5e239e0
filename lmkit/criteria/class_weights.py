"""`--class-weights`: how much each class counts in the loss."""

import math
import re
from dataclasses import dataclass

import numpy as np

from lmkit.errors import LmkitError, unknown
from lmkit.io.readers.column_names import folded
from lmkit.options import option


@dataclass(frozen=True)
class ClassWeightOptions:
    """Loss"""

    class_weights: str | None = option(
        None,
        "balanced makes all classes count alike, however rare. Or NAME=W,... gives some classes "
        "a weight, and the others 1.",
    )

    def named(self, labels: list[str]) -> np.ndarray | None:
        """Each label's weight. None for `balanced`, which depends on the data."""
        text = str(self.class_weights).strip()
        if text.lower() == "balanced":
            return None
        weights, places = np.ones(len(labels)), {folded(x): n for n, x in enumerate(labels)}
        # A label may have commas, and so ends only at its weight.
        parts = re.findall(r"\s*(.+?)\s*=\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*(?:,|$)|(.+)", text)
        for name, weight, rest in parts or [("", "", text)]:
            if rest or not 0 < float(weight or 0) < math.inf:
                raise LmkitError(
                    "--class-weights takes balanced, or labels with weights above 0 as in "
                    f"{labels[0]}=5, and not {text!r}"
                )
            if folded(name) not in places:
                raise unknown("label in --class-weights", name, labels[:50])
            weights[places[folded(name)]] = float(weight)
        return weights

    def among_classes(self, labels: list[str], counts: np.ndarray) -> np.ndarray:
        """Their mean over the training examples is 1, so that the loss keeps its size."""
        weights = 1 / counts.clip(1) if (named := self.named(labels)) is None else named
        return weights * counts.sum() / (weights @ counts)

    def of_positives(self, labels: list[str], counts: np.ndarray, examples: int) -> np.ndarray:
        """Where each label is a yes or a no: the weight of a yes against that of a no."""
        named = self.named(labels)
        return (examples - counts).clip(1) / counts.clip(1) if named is None else named
