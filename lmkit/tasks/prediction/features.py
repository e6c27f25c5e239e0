"""The states of chosen layers, for every token."""

from dataclasses import dataclass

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
from lmkit.tasks.common.lengths import cut_to_fit


@dataclass(frozen=True)
class FeatureOptions:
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
        report_cut(np.sum([column.lengths for column in texts], axis=0) > room, "inputs", limit)
        sequences = [
            family.frame(self.tokenizer, cut_to_fit([column[index] for column in texts], room)[0])
            for index in range(len(texts[0]))
        ]
        examples = Examples.of([Example([sequence]) for sequence in sequences])
        found = engine.outputs(
            examples,
            lambda _, states, batch: states.split(batch.tokens.lengths.tolist()),
            layers_named(self.options.layers, self.bundle.model.stack.depth, "--layers"),
        )
        return [
            {
                "tokens": self.tokenizer.pieces(each.ids if each.source is None else each.source),
                "features": states,
            }
            for each, states in zip(sequences, found, strict=True)
        ]
