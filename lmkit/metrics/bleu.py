"""Corpus BLEU, by sacrebleu."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
import regex

from lmkit.metrics.base import Metric
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_metric
from lmkit.text.words import UNSPACED, is_mostly_unspaced


@dataclass(frozen=True)
class BleuOptions:
    """BLEU"""

    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] | None = option(
        None,
        "How sacrebleu splits words. Default: zh for Chinese, char for other scripts "
        "with no spaces, else 13a.",
    )
    lowercase: bool = option(False, "Ignore case in BLEU.", aliases=("--ignore-case",))
    strip_diacritics: bool = option(False, "Remove accents from both sides.")


def tokenizer_for(references: Iterable[str]) -> str:
    """The sacrebleu tokenizer for the references' script. Its `zh` splits no kana and no Thai."""
    if not is_mostly_unspaced(text := " ".join(references)):
        return "13a"
    others = regex.findall(rf"(?V1)[{UNSPACED}--\p{{Han}}]", text)
    return "zh" if 10 * len(others) < len(regex.findall(r"\p{Han}", text)) else "char"


@register_metric("bleu", "sacrebleu")
class Bleu(Metric):
    """Corpus BLEU, from each sentence's n-gram counts."""

    Options = BleuOptions
    keys = ("bleu",)

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        # Imported here, as every command loads this module for its options.
        from sacrebleu import BLEU

        tokenizer = self.options.bleu_tokenizer or tokenizer_for(chain(*references))
        self._bleu = BLEU(self.options.lowercase, force=True, tokenize=tokenizer)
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
