"""Zero-shot multiple choice: the answer that a language model finds likeliest."""

import numpy as np

from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.records import Choice
from lmkit.models.bundle import Bundle
from lmkit.nn.packed import starts_of
from lmkit.registry import register_task
from lmkit.tasks.base import Prediction, Task
from lmkit.tasks.common.choices import ChoiceSchema
from lmkit.tasks.common.continuations import continues_text, mean_log_probs
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.windows import CutOptions


class _EachChoiceSchema(ChoiceSchema):
    def characters_read(self, records: list[Choice]) -> int:
        """The context is tokenised again for each choice."""
        return sum(
            len(x.choices) * (len(x.context) + len(x.question) + len(x.rest))
            + sum(map(len, x.choices))
            for x in records
        )


@register_task("zero-shot-choice")
class ZeroShotChoice(Task):
    """As in GPT's paper: the answer whose tokens have the best mean log-probability."""

    Options = PredictOptions = CutOptions
    schema = _EachChoiceSchema()
    criteria = ()
    fits_any_model = True

    def __init__(self, options: CutOptions, bundle: Bundle) -> None:
        super().__init__(options, bundle)
        if not continues_text(bundle):
            raise LmkitError("--task zero-shot-choice needs a GPT that has not been fine-tuned")

    def predict_records(self, records: list[Choice], engine: Engine) -> list[Prediction]:
        sides = zip(*(pair for record in records for pair in _continuations(record)), strict=True)
        pairs = list(zip(*(self.tokenizer.encode(list(side)) for side in sides), strict=True))
        means, are_cut = mean_log_probs(pairs, self.bundle, engine, self.options.long_texts)
        starts = starts_of(np.array([len(record.choices) for record in records]))
        report_cut(
            np.logical_or.reduceat(are_cut, starts), "questions", self.bundle.config.positions
        )
        return [
            {"choice": int(row.argmax()), "scores": np.exp(row - np.logaddexp.reduce(row)).tolist()}
            for row in np.split(means, starts[1:])
        ]


def _continuations(record: Choice) -> list[tuple[str, str]]:
    """Where the choices fill a gap, what is scored is the rest of the sentence."""
    given = f"{record.context} {record.question}".strip()
    return [
        (f"{given} {choice}".lstrip(), record.rest)
        if record.rest.strip()
        else (given, f" {choice}")
        for choice in record.choices
    ]
