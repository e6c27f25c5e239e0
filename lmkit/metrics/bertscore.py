"""BERTScore (Zhang et al., 2020), without importance weights or rescaling."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, joined
from lmkit.errors import LmkitError
from lmkit.metrics.base import Metric
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.progress import log
from lmkit.registry import register_metric

# The layers that the authors chose on WMT16.
_LAYERS = {
    "roberta-large": 17,
    "roberta-base": 10,
    "bert-large-uncased": 18,
    "bert-base-uncased": 9,
    "bert-base-multilingual-cased": 9,
}


@dataclass(frozen=True)
class BertScoreOptions:
    """BERTScore"""

    bertscore_model: str = option(
        "FacebookAI/roberta-large", "A BERT or RoBERTa model.", path="model"
    )
    bertscore_layer: int | None = option(
        None, "Default: the authors' choice for the model, else three quarters up.", minimum=0
    )


@register_metric("bertscore")
class BertScore(Metric):
    """F1, precision and recall of greedily matched token embeddings."""

    Options = BertScoreOptions
    keys = ("bertscore", "bertscore_precision", "bertscore_recall")

    def load_models(self, load: Callable[[str], Any]) -> None:
        name = self.options.bertscore_model
        self._model = load(name)
        bundle = self._model.bundle
        if not bundle.family.is_encoder:
            raise LmkitError(f"--bertscore-model {name} is not an encoder, as BERT is")
        usual = _LAYERS.get(name.rpartition("/")[2], round(0.75 * bundle.config.layers))
        chosen = self.options.bertscore_layer
        self._layer = usual if chosen is None else chosen
        if self._layer > bundle.config.layers:
            raise LmkitError(
                f"--bertscore-layer {self._layer}: {name} has {bundle.config.layers} layers"
            )

    def statistics(self, outputs: list[str], references: list[list[str]]) -> np.ndarray:
        bundle, cut, examples = self._model.bundle, 0, []
        template = bundle.family.template(bundle.tokenizer)
        room = bundle.config.positions - template.overhead(1)
        for output, golds in zip(outputs, references, strict=True):
            # The authors put a space first, so that RoBERTa spells every word alike.
            encoded = bundle.tokenizer.encode(
                [f" {text.strip()}".rstrip() for text in (output, *golds)]
            )
            cut += sum(len(ids) > room for ids in encoded)
            framed = [bundle.family.frame(bundle.tokenizer, [joined(x[:room])]) for x in encoded]
            examples.append(Example(framed))
        if cut:
            log.warning("BERTScore reads only the first %d tokens of %d texts", room, cut)
        scores = partial(_scores, slice(len(template.opening), -len(template.closing)))
        return np.array(self._model.engine.outputs(Examples.of(examples), scores, (self._layer,)))

    def notes(self) -> dict[str, str]:
        model = self.options.bertscore_model
        return {"bertscore_settings": f"{model}|layer:{self._layer}|idf:no|rescale:no"}


def _scores(words: slice, model: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
    texts = iter(F.normalize(states).split(batch.tokens.lengths.tolist()))
    for count in batch.sequence_counts.tolist():
        output, *golds = (next(texts) for _ in range(count))
        yield torch.stack([_match(output, gold, words) for gold in golds]).amax(0)


def _match(output: Tensor, gold: Tensor, words: slice) -> Tensor:
    """F1, precision and recall. Special tokens around the `words` are matched but not scored."""
    if not (len(output[words]) and len(gold[words])):
        return output.new_zeros(3)
    similarity = output @ gold.T
    precision, recall = similarity.amax(1)[words].mean(), similarity.amax(0)[words].mean()
    return torch.stack([2 * precision * recall / (precision + recall), precision, recall])
