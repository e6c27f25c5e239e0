"""Ask a pre-trained model what belongs in the place of each mask."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lmkit.data.examples import NO_TARGET, Batch, Example, Examples, joined
from lmkit.data.store import Columns, Ragged
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.records import Labelled
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task
from lmkit.tasks.common.labelled import LabelledSchema
from lmkit.tokenization.tokenizer import Tokenizer

_MASK = re.compile(r"<mask>|\[MASK\]")


class _RawTextSchema(LabelledSchema):
    def encode(self, records: list[Labelled], tokenizer: Tokenizer) -> Columns:
        return {"raw": Ragged.of_texts([" ".join(record.texts) for record in records])}


@dataclass(frozen=True)
class FillMaskOptions:
    """Fill-mask"""

    top_k: int = option(5, "Candidates for each mask.", minimum=1, maximum=10_000)


@register_task("fill-mask")
class FillMask(Task):
    Options = PredictOptions = FillMaskOptions
    schema = _RawTextSchema()
    criteria = ()
    fits_any_model = True

    def _example(self, text: str) -> Example:
        family, mask = self.bundle.family, self.tokenizer["mask"]
        spelled = _MASK.sub(lambda _: self.tokenizer.roles["mask"], text)
        (ids,) = self.tokenizer.encode_with_masks([spelled])
        sequence = family.frame(self.tokenizer, [joined(ids)])
        if sequence.size > self.bundle.config.positions:
            raise LmkitError(
                f"the input {text[:40]!r}... has {sequence.size} tokens; "
                f"the model reads {self.bundle.config.positions}"
            )
        shown = sequence.ids if sequence.source is None else sequence.source
        return Example([replace(sequence, targets=np.where(shown == mask, mask, NO_TARGET))])

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        bundle = self.bundle
        has_head = "vocabulary" in bundle.metadata.heads
        if bundle.config.causal or not (has_head and bundle.has_role("mask")):
            raise LmkitError(
                "--task fill-mask needs a BERT, RoBERTa or BART, or a successor, with its mask "
                "token and its pre-training head; this model can do --task features and embedding"
            )

        def probs(model: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
            logits = model.logits(states[batch.target_rows])
            return logits.float().softmax(1).split(batch.target_counts.tolist())

        texts = columns["raw"].texts()
        found = engine.outputs(Examples.of([self._example(text) for text in texts]), probs)
        return [self._filled(text, rows) for text, rows in zip(texts, found, strict=True)]

    def _filled(self, text: str, rows: np.ndarray) -> Prediction:
        ordinary, candidates = self.tokenizer.ordinary_ids, []
        for probs in rows:
            best = ordinary[np.argsort(-probs[ordinary], kind="stable")[: self.options.top_k]]
            found = ((self.tokenizer.decode([i]).strip(), float(probs[i])) for i in best)
            candidates.append([{"token": token, "score": score} for token, score in found])
        words = (str(each[0]["token"]).removeprefix("##") for each in candidates)
        return {
            "text": _MASK.sub(lambda found: next(words, found[0]), text),
            "candidates": candidates,
        }
