"""What a trivial model scores on the validation set, and whether a run has done better.

A falling loss proves little: it falls too while a model learns only how frequent each token is.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from lmkit import progress
from lmkit.data.examples import Examples
from lmkit.data.store import Columns, DataFolder
from lmkit.tasks.base import Task
from lmkit.tasks.pretraining.base import Pretraining
from lmkit.tasks.pretraining.causal_lm import CausalLm
from lmkit.training.config import TrainConfig

Measure = Callable[[Examples], dict[str, float]]

_CLEAR_GAIN, _CLEAR_GAIN_IF_OPEN_ENDED = 0.07, 0.02
"""Shares of a control's loss. An ELI5 question takes only 4.5% off the loss of its answer."""
_PRIOR_WEIGHTS = np.logspace(0, 7, 15)[:, None]
_CONTROLS = {
    "majority": "always giving the most frequent label",
    "constant": "always giving the same value",
    "no_answer": "never answering",
    "random": "a random order",
    "shuffled": "the same model with shuffled sources",
}


@dataclass(frozen=True)
class LossControls:
    """The figures that stand beside one data folder's validation losses."""

    task: Task
    data: DataFolder
    valid: Columns
    examples: Examples

    def beside(self, losses: dict[str, float], measure: Measure) -> dict[str, float]:
        figures, name = {}, "nll_loss" if "nll_loss" in losses else "loss"
        if self._shuffled is not None and len(self._shuffled) > 1:
            figures[f"shuffled_{name}"] = measure(self._shuffled)[name]
        if name == "nll_loss" and self._unigram_entropy is not None:
            figures["unigram_entropy"] = self._unigram_entropy
        if name == "nll_loss" and self._targets_per_byte:
            figures["bits_per_byte"] = losses[name] * self._targets_per_byte / math.log(2)
        return figures

    @cached_property
    def _shuffled(self) -> Examples | None:
        """The examples, with what each is predicted from moved to another."""
        task, columns = self.task, self.valid
        if isinstance(task, Pretraining):
            return self.examples.with_shuffled_sources() if task.needs_decoder else None
        is_matching = "second" in columns and not task.metrics
        if (moved := "text" if is_matching else "source") not in columns:
            return None
        with progress.quiet():
            return task.examples({**columns, moved: columns[moved].shuffled()})

    @cached_property
    def _targets_per_byte(self) -> float | None:
        """Only causal LM's loss is the likelihood of the whole text."""
        return self.task.targets_per_byte(self.valid) if isinstance(self.task, CausalLm) else None

    @cached_property
    def _unigram_entropy(self) -> float | None:
        if not (isinstance(self.task, Pretraining) and self.examples.smallest().targets.numel()):
            return None
        size, splits = len(self.task.tokenizer), (self.valid, self.data.open("train"))
        return unigram_entropy(*(columns["text"].token_counts(size) for columns in splits))


def unigram_entropy(counts: np.ndarray, prior_counts: np.ndarray) -> float:
    """Each token is predicted from the counts of all the others, smoothed with the prior's.

    The plain entropy of a short text is far too low: a word that occurs once would predict itself.
    """
    prior = ((prior_counts + 1) / (prior_counts + 1).sum())[counts > 0]
    counts = counts[counts > 0]
    chances = (counts - 1 + _PRIOR_WEIGHTS * prior) / (counts.sum() - 1 + _PRIOR_WEIGHTS)
    return float((-np.log(chances) @ counts).min() / counts.sum())


def trivial_outputs(kind: str, references: list[list[Any]]) -> tuple[str, list[Any]] | None:
    """The name and the outputs of a model that ignores its input, for a kind of metric."""
    golds = list(chain.from_iterable(references))
    if kind == "label":
        return "majority", _most_frequent(golds) * len(references)
    if kind == "labels":
        return "majority", [_most_frequent(list(chain(*golds)))] * len(references)
    if kind == "tags":
        tag = _most_frequent(list(chain(*golds)))
        return "majority", [tag * len(tags) for tags, *_ in references]
    if kind == "hits":
        draw = np.random.default_rng(0)
        return "random", [draw.permutation([*grades]).tolist() for grades in golds]
    if kind == "value":
        return "constant", [0.0] * len(references)
    return ("no_answer", [""] * len(references)) if kind == "answer" else None


def _most_frequent(values: list[Any]) -> list[Any]:
    return [value for value, _ in Counter(values).most_common(1)]


def shortfall(figures: Mapping[str, Any], examples: int, task: str) -> str | None:
    """A sentence about the first of a validation's figures that is no better than its control."""
    gain = _CLEAR_GAIN_IF_OPEN_ENDED if task == "seq2seq" else _CLEAR_GAIN
    hidden = "hidden_nll_loss" if "hidden_nll_loss" in figures else "nll_loss"
    pairs = [(hidden, "unigram_entropy", "knowing only how frequent each token is")]
    pairs += [(x, f"{name}_{x}", what) for name, what in _CONTROLS.items() for x in figures]
    for name, control, what in pairs:
        own, trivial = figures.get(name), figures.get(control)
        if own is None or trivial is None:
            continue
        is_loss = name.endswith("loss")
        if not (own < (1 - gain) * trivial if is_loss else _leads(own, trivial, examples)):
            return f"its {name} of {own:.4g} is not clearly better than {trivial:.4g} from {what}"
    return None


def _leads(own: float, trivial: float, examples: int) -> bool:
    """Whether a score is ahead by two standard errors, taken as those of a percentage."""
    return own >= 100 or own - trivial > 2 * math.sqrt(max(own * (100 - own), 0) / examples)


def usual_remedy(config: TrainConfig) -> str:
    """What most likely helps a run with these options that has not learned."""
    if config.start.paper_init:
        return "The paper's first weights are slow to leave that level, so leave out --paper-init"
    if "lr" in config.flags:
        return "Try the default --lr if yours is another, and then a longer run"
    return "The likeliest remedy is a longer run: raise --max-epoch or --max-update"


def verdict(reason: str, remedy: str, training_loss: float, valid_loss: float) -> str:
    """The notice of a run that has a `shortfall`."""
    if training_loss < 0.7 * valid_loss:
        remedy = (
            "It has learned the training data by heart, so it needs more of that, "
            "or validation data of the same kind"
        )
    notice = f"the model has learned little or nothing: {reason}. {remedy}"
    return textwrap.fill(notice, 74, break_on_hyphens=False)
