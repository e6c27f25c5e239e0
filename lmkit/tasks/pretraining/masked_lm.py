"""BERT's objective: fill in chosen tokens, and tell whether two spans follow each other."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.random import Generator
from torch import Tensor

from lmkit.data.chunks import Corpus
from lmkit.data.examples import NO_TARGET, Batch, Example, Examples, LazyRandom, Sequence
from lmkit.data.masking import choose_for_masking, substitutes
from lmkit.data.sentence_pairs import draw_pair, shorten
from lmkit.data.sizes import sizes_of
from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.pretraining.base import (
    Pretraining,
    SampleOptions,
    mask_prob_option,
    random_token_option,
)
from lmkit.tokenization.tokenizer import Tokenizer

_DOCUMENTS_LOOKED_AT = 1 << 14


@dataclass(frozen=True)
class MaskOptions(SampleOptions):
    """Objective"""

    mask_prob: float = mask_prob_option(0.15)
    mask_whole_words: bool = option(False, "Hide words, and not their pieces.")


@dataclass(frozen=True)
class MaskedLmOptions(MaskOptions):
    """Objective"""

    leave_unmasked_prob: float = option(
        0.1, "Share of chosen tokens that stay.", minimum=0, maximum=1
    )
    random_token_prob: float = random_token_option(0.1)
    sentence_task: Literal["nsp", "sop", "none"] | None = option(
        None,
        "Next-sentence or sentence-order prediction. "
        "Default: nsp for BERT, sop for ALBERT, else none.",
    )
    short_seq_prob: float = option(
        0.1, "Share of sentence pairs that are shortened.", minimum=0, maximum=1
    )
    mask_ngram: int | None = option(
        None,
        "Hide runs of up to this many words or pieces, the shorter more often. "
        "Default: 3 whole words for ALBERT, else 1.",
        minimum=1,
        maximum=100,
    )


def masked(
    sequence: Sequence,
    tokenizer: Tokenizer,
    options: MaskOptions,
    rng: Generator,
    keep: float = 0.0,
    random: float = 0.0,
    longest_run: int = 1,
) -> Sequence:
    clean = sequence.ids
    candidates = ((clean != tokenizer.ids.get("bos")) & (clean != tokenizer["eos"])).nonzero()[0]
    budget = max(round(options.mask_prob * len(clean)), 1)
    starts_word = tokenizer.word_starts[clean] if options.mask_whole_words else None
    chosen = choose_for_masking(candidates, budget, starts_word, rng, longest_run)
    ids, targets = clean.copy(), np.full(len(clean), NO_TARGET)
    targets[chosen] = gold = clean[chosen]
    ids[chosen] = substitutes(gold, tokenizer["mask"], tokenizer.ordinary_ids, keep, random, rng)
    return Sequence(
        ids, targets, ids != clean, sequence.segments, pooled_position=sequence.pooled_position
    )


@register_task("masked-lm")
class MaskedLm(Pretraining):
    Options = MaskedLmOptions
    starts_short = True
    fast_options: ClassVar[dict[str, Any]] = {"mask_prob": 0.3, "sentence_task": "none"}
    criteria = ("masked-lm", "cross-entropy", "label-smoothed-cross-entropy")

    @property
    def sentence_task(self) -> str:
        return self.options.sentence_task or self.bundle.family.sentence_task

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        return self.criteria if self.sentence_task == "none" else self.criteria[:1]

    def prepare(self, train: Columns) -> None:
        if self.options.leave_unmasked_prob + self.options.random_token_prob > 1:
            raise LmkitError("--leave-unmasked-prob and --random-token-prob add up to more than 1")
        super().prepare(train)
        if self.sentence_task != "none" and (problem := self._unfit_for_pairs(Corpus(train))):
            log.warning(
                "--sentence-task %s has little to learn from, as %s. Put a blank line between "
                "documents (see --layout), or pass --sentence-task none",
                self.sentence_task,
                problem,
            )

    def _unfit_for_pairs(self, corpus: Corpus) -> str | None:
        sizes = np.diff(corpus.sentences.searchsorted(corpus.documents[:_DOCUMENTS_LOOKED_AT]))
        if 2 * (sizes == 1).sum() > sizes.sum():
            return "most documents are one sentence, which has no next sentence"
        if self.sentence_task == "nsp" and len(sizes) == 1:
            return "the corpus is one document, so no sentence comes from another"
        return None

    def heads(self) -> dict[str, int]:
        return super().heads() | ({} if self.sentence_task == "none" else {"sentence": 2})

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return model.heads["sentence"](model.pooler(states[batch.pooled_rows]))

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        corpus, family, options = Corpus(columns), self.bundle.family, self.options
        length = self.length_in(phase)
        in_pairs = self.sentence_task != "none"
        overhead = family.template(self.tokenizer).overhead(2 if in_pairs else 1)
        limit = length - overhead
        edges = corpus.chunks(limit)

        def room_in(index: Any) -> Any:
            size = edges[index + 1] - edges[index]
            # A random continuation may be somewhat longer than the true one.
            return np.minimum(size + size // 4 + 4, limit) if self.sentence_task == "nsp" else size

        def build(index: int, make_rng: LazyRandom) -> Example:
            rng, (start, end), label = make_rng(), edges[index : index + 2].tolist(), None
            spans = [(start, end)]
            if in_pairs:
                if rng.random() < options.short_seq_prob:
                    end = shorten(corpus, start, end, limit, rng)
                *spans, label = draw_pair(
                    corpus, start, end, int(room_in(index)), self.sentence_task, rng
                )
            clean = family.frame(self.tokenizer, [corpus.text(*span) for span in spans])
            fractions = options.leave_unmasked_prob, options.random_token_prob
            return Example(
                [masked(clean, self.tokenizer, options, rng, *fractions, options.mask_ngram or 1)],
                label,
            )

        sizes = sizes_of(len(edges) - 1, lambda n: room_in(n) + overhead, length)
        return Examples(sizes, build, sparse=True)
