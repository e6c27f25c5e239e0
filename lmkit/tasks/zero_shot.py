"""Choose among labels that the model has never been trained on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lmkit.criteria.base import token_losses
from lmkit.data.examples import NO_TARGET, Batch, Example, Examples, LazyRandom, Sequence, joined
from lmkit.data.store import Columns, Ragged
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.models.bundle import Bundle
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import report_cut, task_of
from lmkit.tasks.classification import Classification, best_scores
from lmkit.tasks.labelled import LabelledSchema
from lmkit.tasks.roles import Predicting, Prediction

_PAIRS_AT_ONCE = 8192


@dataclass(frozen=True)
class ZeroShotOptions:
    """Zero-shot"""

    labels: tuple[str, ...] = option((), "The labels, with commas between; or repeat it.")
    template: str = option("This is about {}.", "The sentence that a label is put into, at {}.")
    top_k: int | None = option(None, "Most labels in scores.", minimum=1)


@register_task("zero-shot")
class ZeroShot(Predicting):
    Options = PredictOptions = ZeroShotOptions
    schema = LabelledSchema()
    fits_any_model = True

    def __init__(self, options: ZeroShotOptions, bundle: Bundle) -> None:
        super().__init__(options, bundle)
        given = options.labels if options.labels[1:] else "".join(options.labels).split(",")
        self._labels = list(dict.fromkeys(filter(None, map(str.strip, given))))
        if len(self._labels) < 2:
            raise LmkitError("--task zero-shot needs two or more --labels, such as sport,politics")
        if "{}" not in options.template:
            raise LmkitError("--template needs {} where the label goes")
        self._sentences = [options.template.replace("{}", label) for label in self._labels]
        own, names = task_of(bundle), bundle.trained_for.labels
        entailing = [n for n, name in enumerate(names) if name.lower().startswith("entail")]
        self._judge = (own, entailing[0]) if isinstance(own, Classification) and entailing else None
        if not (
            self._judge
            or (getattr(own, "continues", False) and "vocabulary" in bundle.trained_for.heads)
        ):
            raise LmkitError(
                "--task zero-shot needs a GPT, or a classifier with the label `entailment`, "
                "such as facebook/bart-large-mnli"
            )

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        if "second" in columns:
            raise LmkitError("--task zero-shot reads one text for each input; see --text-column")
        texts = [columns["text"][number] for number in range(len(columns["text"]))]
        score, size = (
            self._entailed if self._judge else self._continued,
            max(_PAIRS_AT_ONCE // len(self._labels), 1),
        )
        parts = [score(texts[start : start + size], engine) for start in range(0, len(texts), size)]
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
        longest = self.bundle.config.positions
        pairs: Columns = {
            "text": Ragged.of([ids[:longest] for ids in texts for _ in claims], np.int32),
            "second": Ragged.of(claims * len(texts), np.int32),
        }
        return np.array(engine.outputs(classifier.inputs(pairs), classifier.readout))[:, entailment]

    def _continued(self, texts: list[np.ndarray], engine: Engine) -> np.ndarray:
        """The mean log-probability of each sentence's tokens, from where the sentences differ."""
        endings = self.tokenizer.encode([f" {sentence}" for sentence in self._sentences])
        differ = [len(set(column)) > 1 for column in zip(*endings, strict=False)]
        shared = differ.index(True) if any(differ) else len(differ) - 1
        opening = [self.tokenizer["eos"]] if self.bundle.has_role("eos") else []
        positions = self.bundle.config.positions
        if (room := positions + 1 - len(opening) - max(map(len, endings))) < 1 or shared < 0:
            raise LmkitError(f"--template with a label must have 1 to {positions - 1} tokens")
        lengths = np.array([len(ids) for ids in texts])
        report_cut(lengths > room, "inputs", positions)

        def build(index: int, _: LazyRandom) -> Example:
            text, ending = texts[index // len(endings)][-room:], endings[index % len(endings)]
            ids = joined(opening if len(text) else opening or ending[:1], text, ending)
            is_scored = np.arange(len(ids)) >= len(ids) - len(ending) + shared
            return Example([Sequence(ids[:-1], targets=np.where(is_scored, ids, NO_TARGET)[1:])])

        def means(model: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
            losses = token_losses(model, states, batch)[1].split(batch.target_counts.tolist())
            return [-each.mean() for each in losses]

        sizes = np.add.outer(lengths.clip(max=room), [len(each) for each in endings]).ravel()
        return np.array(engine.outputs(Examples(sizes, build, sparse=True), means))
