"""chrF and TER, by sacrebleu, with its default settings."""

from itertools import chain, zip_longest
from typing import Any

import numpy as np

from lmkit.metrics.base import Metric
from lmkit.registry import register_metric
from lmkit.text.words import is_mostly_unspaced


class _Sacrebleu(Metric):
    """A corpus score from each sentence's statistics, which only private methods give."""

    def _scorer(self, references: list[list[str]]) -> Any:
        raise NotImplementedError

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        self._metric = self._scorer(references)
        streams = list(zip_longest(*references))
        return np.array(self._metric._extract_corpus_statistics(outputs, streams), float)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        score = self._metric._compute_score_from_stats(statistics.sum(0).tolist())
        return {self.keys[0]: score.score}

    def notes(self) -> dict[str, str]:
        return {f"{self.keys[0]}_signature": str(self._metric.get_signature())}


@register_metric("chrf")
class Chrf(_Sacrebleu):
    """The F-score of character n-grams."""

    keys = ("chrf",)

    def _scorer(self, references: list[list[str]]) -> Any:
        # Imported here, as every command loads this module.
        from sacrebleu import CHRF

        return CHRF()


@register_metric("ter")
class Ter(_Sacrebleu):
    """The translation edit rate, for which lower is better."""

    keys = ("ter",)

    def _scorer(self, references: list[list[str]]) -> Any:
        from sacrebleu import TER

        is_unspaced = is_mostly_unspaced(" ".join(chain(*references)))
        return TER(normalized=is_unspaced, asian_support=is_unspaced)
