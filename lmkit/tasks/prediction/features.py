"""The states of chosen layers, for every token."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from lmkit.data.examples import Example, Examples
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.labelled import LabelledSchema, texts_of
from lmkit.tasks.common.lengths import truncate_pair
from lmkit.tasks.common.windows import SEE_LONG_TEXTS, CutOptions


@dataclass(frozen=True)
class FeatureOptions(CutOptions):
    """Features"""

    layers: str = option(
        "-1",
        "Layers to join, such as -1,-2, or all. The embeddings are 0; the last is -1.",
        aliases=("--layer",),
    )


def layers_named(given: str, depth: int, flag: str) -> tuple[int, ...]:
    if given == "all":
        return tuple(range(1, depth + 1))
    known = {str(layer): layer for layer in range(-depth - 1, depth + 1)}
    names = given.replace(",", " ").split()
    if not names or not set(names) <= known.keys():
        raise LmkitError(f"{flag} takes numbers from {-depth - 1} to {depth}, not {given!r}")
    return tuple(known[name] for name in names)


@register_task("features")
class Features(Task):
    Options = PredictOptions = FeatureOptions
    schema = LabelledSchema()
    criteria = ()
    fits_any_model = True

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        if len(engine.models) > 1:
            raise LmkitError("--task features takes one --model")
        texts, family, limit = texts_of(columns), self.bundle.family, self.length_limit(None, "")
        room = limit - family.template(self.tokenizer).overhead(len(texts))
        inputs = [_stretches([column[n] for column in texts], room) for n in range(len(texts[0]))]
        if self.options.long_texts == "cut":
            report_cut(np.array([len(x) > 1 for x in inputs]), "inputs", limit, SEE_LONG_TEXTS)
            inputs = [own[:1] for own in inputs]
        sequences = [family.frame(self.tokenizer, parts) for own in inputs for parts in own]
        examples = Examples.of([Example([sequence]) for sequence in sequences])
        found = engine.outputs(
            examples,
            lambda _, states, batch: states.split(batch.tokens.lengths.tolist()),
            layers_named(self.options.layers, self.bundle.model.stack.depth, "--layers"),
        )
        ids = [each.ids if each.source is None else each.source for each in sequences]
        edges = pairwise(accumulate(map(len, inputs), initial=0))
        return [
            {
                "tokens": self.tokenizer.pieces(np.concatenate(ids[start:end])),
                "features": np.concatenate(found[start:end]),
            }
            for start, end in edges
        ]


def _stretches(texts: list[np.ndarray], room: int) -> list[list[np.ndarray]]:
    """Windows that do not overlap, so that each token has one state."""
    found: list[list[np.ndarray]] = []
    while not found or any(map(len, texts)):
        kept = truncate_pair(len(texts[0]), sum(map(len, texts[1:])), room)
        found.append([text[:size] for text, size in zip(texts, kept, strict=False)])
        texts = [text[size:] for text, size in zip(texts, kept, strict=False)]
    return found
