"""Zero-shot classification: labels that the model has never been trained on."""

import sys
from dataclasses import dataclass

import numpy as np

from lmkit.data.examples import joined
from lmkit.data.store import Columns, Ragged
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.records import Labelled
from lmkit.models.bundle import Bundle
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task, task_of
from lmkit.tasks.common.continuations import continues_text, mean_log_probs
from lmkit.tasks.common.cut_notices import report_cut, report_cut_tally, tallying_cuts
from lmkit.tasks.common.labelled import LabelledSchema
from lmkit.tasks.common.windows import CutOptions
from lmkit.tasks.finetuning.classification import Classification, best_scores

_PAIRS_AT_ONCE = 8192


@dataclass(frozen=True)
class ZeroShotOptions(CutOptions):
    """Zero-shot"""

    labels: tuple[str, ...] = option((), "The labels, with commas between; or repeat it.")
    template: str = option("This is about {}.", "The sentence that a label is put into, at {}.")
    top_k: int | None = option(None, "Most labels in scores.", minimum=1)


class _EachLabelSchema(LabelledSchema):
    def __init__(self, labels: list[str], template: str, positions: int) -> None:
        super().__init__()
        self._labels, self._template, self._positions = labels, template, positions

    def characters_read(self, records: list[Labelled]) -> int:
        """Each text is tokenised once, and as much of it as fits is read with each label."""
        template, sizes = self._template, list(map(self.size, records))
        sentences = sum(len(template) + template.count("{}") * len(x) for x in self._labels)
        read = sum(min(size, self._positions) for size in sizes) * len(self._labels)
        return sum(sizes) + read + sentences * max(len(records), 1)


@register_task("zero-shot")
class ZeroShot(Task):
    Options = PredictOptions = ZeroShotOptions
    schema = LabelledSchema()
    criteria = ()
    fits_any_model = True

    def __init__(self, options: ZeroShotOptions, bundle: Bundle) -> None:
        super().__init__(options, bundle)
        given = options.labels if options.labels[1:] else "".join(options.labels).split(",")
        self._labels = list(dict.fromkeys(filter(None, map(str.strip, given))))
        if len(self._labels) < 2:
            raise LmkitError("--task zero-shot needs two or more --labels, such as sport,politics")
        if "{}" not in options.template:
            raise LmkitError("--template needs {} where the label goes")
        self._longest = bundle.config.positions if options.long_texts == "cut" else sys.maxsize
        self.schema = _EachLabelSchema(self._labels, options.template, self._longest)
        own, names = task_of(bundle, long_texts=options.long_texts), bundle.metadata.labels
        entailing = [n for n, name in enumerate(names) if name.lower().startswith("entail")]
        self._judge = (own, entailing[0]) if isinstance(own, Classification) and entailing else None
        if not (self._judge or continues_text(bundle)):
            raise LmkitError(
                "--task zero-shot needs a GPT, or a classifier with the label `entailment`, "
                "such as facebook/bart-large-mnli"
            )

    @property
    def _sentences(self) -> list[str]:
        return [self.options.template.replace("{}", label) for label in self._labels]

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        if "second" in columns:
            raise LmkitError("--task zero-shot reads one text for each input; see --text-column")
        texts = [columns["text"][number] for number in range(len(columns["text"]))]
        pairs = np.add.outer(
            columns["text"].lengths, list(map(len, self.tokenizer.encode(self._sentences)))
        )
        engine.caller.admit_tokens(int(pairs.clip(max=self._longest).sum()))
        score = self._entailed if self._judge else self._continued
        size = max(_PAIRS_AT_ONCE // len(self._labels), 1)
        with tallying_cuts() as cuts:
            parts = [score(texts[n : n + size], engine) for n in range(0, len(texts), size)]
        report_cut_tally(cuts)
        logits = np.concatenate(parts, dtype=float).reshape(len(texts), -1)
        return [
            {
                "label": self._labels[row.argmax()],
                "scores": best_scores(self._labels, row, self.options.top_k),
            }
            for row in np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        ]

    def _entailed(self, texts: list[np.ndarray], engine: Engine) -> np.ndarray:
        assert self._judge
        (classifier, entailment), claims = self._judge, self.tokenizer.encode(self._sentences)
        longest = self._longest
        pairs: Columns = {
            "text": Ragged.of([ids[:longest] for ids in texts for _ in claims], np.int32),
            "second": Ragged.of([ids[:longest] for ids in claims] * len(texts), np.int32),
        }
        with tallying_cuts():  # It would count each pair, where the user counts texts.
            logits = classifier.head_outputs(pairs, engine, lambda each: each[:, entailment])
        limit = classifier.length_limit(classifier.options.max_positions, "--max-positions")
        room = (
            limit - self.bundle.family.template(self.tokenizer).overhead(2) - max(map(len, claims))
        )
        if classifier.options.long_texts == "cut":
            report_cut(np.array([len(ids) > room for ids in texts]), "inputs", limit)
        return np.array(logits)

    def _continued(self, texts: list[np.ndarray], engine: Engine) -> np.ndarray:
        """The mean log-probability of each sentence's tokens, from where the sentences differ."""
        endings = self.tokenizer.encode([f" {sentence}" for sentence in self._sentences])
        differ = [len(set(column)) > 1 for column in zip(*endings, strict=False)]
        shared = differ.index(True) if any(differ) else max(len(differ) - 1, 0)
        contexts = (joined(text, endings[0][:shared]) for text in texts)
        rests = [ending[shared:] for ending in endings]
        pairs = [(context, rest) for context in contexts for rest in rests]
        means, are_cut = mean_log_probs(pairs, self.bundle, engine, self.options.long_texts)
        report_cut(are_cut.reshape(len(texts), -1).max(1), "inputs", self.bundle.config.positions)
        return means
