"""What the tasks share whose head reads one state for each input, as classification does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import dataset_of
from lmkit.models.heads import through_bilstm
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.tasks.base import Task, TaskState
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.labelled import texts_of
from lmkit.tasks.common.prompts import prompt_length, with_prompt
from lmkit.tasks.common.windows import (
    SEE_LONG_TEXTS,
    Windowing,
    WindowOptions,
    as_windows,
    mean_over_windows,
    pooled_outputs,
)


def bilstm_option() -> Any:
    return option(False, "Put a new two-layer BiLSTM under the head.")


@dataclass(frozen=True)
class SentenceOptions(WindowOptions):
    """Classification and regression"""

    symmetric: bool | None = option(
        None, "Read a pair in both orders and add the states. Default: for GPT on similarity tasks."
    )
    bilstm: bool = bilstm_option()


@dataclass(frozen=True)
class SequenceState(TaskState):
    kept: ClassVar[tuple[str, ...]] = ("prompt", "cuts_start")

    prompt: str = ""
    """It goes before each input."""
    texts: int | None = None
    """How many texts an input has."""


class SequenceLevelTask(Task):
    """A task whose head reads one state for each input. A subclass may change `pool` and `head`."""

    Options: ClassVar[type] = SentenceOptions
    PredictOptions: ClassVar[type] = WindowOptions
    State: ClassVar[type[TaskState]] = SequenceState
    state: SequenceState
    is_similarity: ClassVar[bool] = False

    @property
    def _symmetric(self) -> bool:
        if self.options.symmetric is not None:
            return self.options.symmetric
        similarity = self.is_similarity or dataset_of(self.bundle.metadata.dataset).symmetric
        return similarity and self.bundle.family.reads_both_orders

    @property
    def reads_every_token(self) -> bool:
        return "bilstm" in self.heads() or self.bundle.family.pools_every_token

    @property
    def reads_both_orders(self) -> bool:
        return self._symmetric and self.state.texts == 2

    def prepare(self, train: Columns) -> None:
        self.draft.require_roles(*self.bundle.family.template_roles)
        self.state = replace(self.state, texts=len(texts_of(train)))

    def pool(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """A row for each sequence."""
        states = through_bilstm(model, states, batch.tokens.lengths)
        return self.bundle.family.pool(model, states, batch)

    def head(self, model: Model, rows: Tensor, count: int) -> Tensor:
        """The outputs of so many examples. A pair that is read in both orders has two rows."""
        summed = rows.unflatten(0, (count, -1)).sum(1) if len(rows) > count else rows
        return model.heads["classifier"](summed)

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return self.head(
            model, mean_over_windows(self.pool(model, states, batch), batch), batch.size
        )

    def head_outputs(
        self, columns: Columns, engine: Engine, finish: Callable[[Tensor], Tensor]
    ) -> list[np.ndarray]:
        """What `finish` makes of the head's outputs for each input, averaged over the models."""

        def finished(model: Model, rows: Tensor, counts: np.ndarray) -> Tensor:
            return finish(self.head(model, rows, len(counts)))

        return pooled_outputs(engine, self.inputs(columns), self.pool, finished)

    def inputs(self, columns: Columns, labels: Any = None) -> Examples:
        """`labels`, which training has, can be indexed by an example's number."""
        texts, family = texts_of(columns), self.bundle.family
        if len(texts) != (trained := self.state.texts or len(texts)):
            raise LmkitError(
                f"the model reads {trained} text(s) for each input, "
                f"but this data has {len(texts)}; see --text-column"
            )
        texts[0] = with_prompt(texts[0], self.state.prompt, self.tokenizer)
        prompt = prompt_length(self.state.prompt, self.tokenizer)
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(len(texts))
        orders = (1, -1) if self._symmetric and len(texts) == 2 else (1,)
        # An odd token would go to whichever text came first.
        room = (limit - overhead) // len(orders) * len(orders)
        fitting = Windowing(
            room, self.options.long_texts, self.state.cuts_start, labels is not None
        )

        def windows(index: int, rng: LazyRandom | None = None) -> list[list[np.ndarray]]:
            return fitting.windows([column[index] for column in texts], prompt, rng)

        def build(index: int, rng: LazyRandom) -> Example:
            views, sequences = windows(index, rng), []
            for order in orders:
                sequences += as_windows(family.frame(self.tokenizer, x[::order]) for x in views)
            return Example(sequences, labels[index] if labels is not None else None)

        lengths = np.sum([column.lengths for column in texts], axis=0)
        sizes, too_long = (np.minimum(lengths, room) + overhead) * len(orders), lengths > room
        if fitting.cuts:
            report_cut(too_long, "inputs", limit, SEE_LONG_TEXTS)
            return Examples(sizes, build, not self.reads_every_token)
        for index in np.flatnonzero(too_long).tolist():
            sizes[index] *= len(windows(index))
        return Examples(sizes, build, not self.reads_every_token, bool(too_long.any()))
