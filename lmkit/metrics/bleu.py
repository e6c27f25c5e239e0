"""Corpus BLEU, by sacrebleu."""

import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import regex

from lmkit.metrics.base import Metric
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_metric


@dataclass(frozen=True)
class BleuOptions:
    """BLEU"""

    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] = option(
        "13a", "How sacrebleu splits words."
    )
    lowercase: bool = option(False, "Ignore case in BLEU.", aliases=("--ignore-case",))
    strip_diacritics: bool = option(False, "Remove accents from both sides.")


@register_metric("bleu", "sacrebleu")
class Bleu(Metric):
    Options = BleuOptions
    keys = ("bleu",)

    def __init__(self, options: Any = None, device: str | None = None) -> None:
        # Imported here, as every command loads this module for its options.
        from sacrebleu import BLEU

        super().__init__(options)
        self._bleu = BLEU(self.options.lowercase, force=True, tokenize=self.options.bleu_tokenizer)

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        detached = sum(output.rstrip().endswith(" .") for output in outputs)
        if 2 * detached > len(outputs) and self.options.bleu_tokenizer != "none":
            log.warning("the outputs look tokenised; BLEU is comparable only on detokenised text")
        rows = []
        for output, golds in zip(outputs, references, strict=True):
            cleaned = [[self._clean(gold)] for gold in golds]
            score = self._bleu.corpus_score([self._clean(output)], cleaned)
            rows.append([score.sys_len, score.ref_len, *score.counts, *score.totals])
        if len(set(map(len, references))) > 1:
            # The signature would give the last output's number of references.
            self._bleu.num_refs = -1
        return np.array(rows)

    def summarise(self, statistics: np.ndarray) -> dict[str, float]:
        length, gold_length, *counts = statistics.sum(0).tolist()
        score = self._bleu.compute_bleu(counts[:4], counts[4:], length, gold_length, "exp")
        return {"bleu": score.score}

    def notes(self) -> dict[str, str]:
        stripped = "|diacritics:removed" if self.options.strip_diacritics else ""
        return {"signature": f"{self._bleu.get_signature()}{stripped}"}

    def _clean(self, text: str) -> str:
        if not self.options.strip_diacritics:
            return text
        return regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFD", text))
