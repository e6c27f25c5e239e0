"""What the tasks share whose head reads one state for each input, as classification does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.generation.config import LongTextOptions
from lmkit.io.readers.datasets import dataset_of
from lmkit.models.heads import through_bilstm
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.runtime.devices import to_device, to_host
from lmkit.tasks.base import Task, TaskState
from lmkit.tasks.common.cut_notices import report_cut
from lmkit.tasks.common.labelled import texts_of
from lmkit.tasks.common.lengths import LengthOptions, cut_to_fit
from lmkit.tasks.common.prompts import with_prompt

_MOST_WINDOWS = 32


@dataclass(frozen=True)
class WindowOptions(LongTextOptions, LengthOptions):
    """Long inputs"""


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
    """A task whose head reads one state for each input."""

    Options: ClassVar[type] = SentenceOptions
    PredictOptions: ClassVar[type] = WindowOptions
    State: ClassVar[type[TaskState]] = SequenceState
    state: SequenceState
    is_similarity: ClassVar[bool] = False
    head: ClassVar[str] = "classifier"

    @property
    def _symmetric(self) -> bool:
        if self.options.symmetric is not None:
            return self.options.symmetric
        similarity = self.is_similarity or dataset_of(self.bundle.metadata.dataset).symmetric
        return similarity and self.bundle.family.reads_both_orders

    @property
    def _in_windows(self) -> bool:
        return self.options.long_texts == "windows"

    @property
    def reads_every_token(self) -> bool:
        return self.options.bilstm or self.bundle.family.pools_every_token

    @property
    def reads_both_orders(self) -> bool:
        return self._symmetric and self.state.texts == 2

    def prepare(self, train: Columns) -> None:
        self.draft.require_roles(*self.bundle.family.template_roles)
        self.state = replace(self.state, texts=len(texts_of(train)))

    def _pooled(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """For each example, the mean over its windows."""
        states = through_bilstm(model, states, batch.tokens.lengths)
        each = self.bundle.family.pool(model, states, batch)
        if len(each) > batch.size:
            windows = batch.sequence_counts // (2 if self.reads_both_orders else 1)
            sums = each.new_zeros(batch.size, each.size(1)).index_add(0, batch.owners, each)
            each = sums / to_device(windows[:, None], each.device)
        return each

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return model.heads[self.head](self._pooled(model, states, batch))

    def answers(
        self, columns: Columns, engine: Engine, finish: Callable[[Tensor], Tensor]
    ) -> list[np.ndarray]:
        """What `finish` makes of the head's outputs for each input, averaged over the models."""
        examples = self.inputs(columns)
        limit = engine.forward_queue.limits.tokens or engine.placement.traits.tokens_per_pass
        is_long = (examples.sizes > limit) & self._in_windows
        short = examples.select(np.flatnonzero(~is_long)) if is_long.any() else examples
        found = iter(
            engine.outputs(
                short, lambda model, *x: finish(model.heads[self.head](self._pooled(model, *x)))
            )
            if len(short)
            else ()
        )
        return [
            self._window_by_window(examples, index, engine, finish) if long else next(found)
            for index, long in enumerate(is_long.tolist())
        ]

    @torch.no_grad()
    def _window_by_window(
        self, examples: Examples, index: int, engine: Engine, finish: Callable[[Tensor], Tensor]
    ) -> np.ndarray:
        """For an input that is too long for one pass. The head waits for all of its windows."""
        sequences, orders = examples.example(0, 0, index).sequences, 1 + self.reads_both_orders
        windows = [Example(sequences[n : n + orders]) for n in range(0, len(sequences), orders)]

        def in_own_place(model: Model, states: Tensor, batch: Batch) -> Tensor:
            """The engine averages over its models, and each one's head needs its own states."""
            pooled = self._pooled(model, states, batch) * len(engine.models)
            return torch.stack([pooled * (each is model) for each in engine.models], 1)

        found = engine.outputs(replace(Examples.of(windows), sparse=examples.sparse), in_own_place)
        means = to_device(np.mean(found, 0), engine.placement.device).split(1)
        outputs = [
            finish(x.heads[self.head](own)) for x, own in zip(engine.models, means, strict=True)
        ]
        return to_host([torch.cat(outputs).float().mean(0)])[0]

    def inputs(self, columns: Columns, labels: Any = None) -> Examples:
        """`labels` can be indexed by an example's number."""
        texts, family = texts_of(columns), self.bundle.family
        if len(texts) != (trained := self.state.texts or len(texts)):
            raise LmkitError(
                f"the model reads {trained} text(s) for each input, "
                f"but this data has {len(texts)}; see --text-column"
            )
        texts[0] = with_prompt(texts[0], self.state.prompt, self.tokenizer)
        limit = self.length_limit(self.options.max_positions, "--max-positions")
        overhead = family.template(self.tokenizer).overhead(len(texts))
        orders = (1, -1) if self._symmetric and len(texts) == 2 else (1,)
        # An odd token would go to whichever text came first.
        room = (limit - overhead) // len(orders) * len(orders)
        in_windows = self._in_windows

        def build(index: int, rng: LazyRandom | None = None) -> Example:
            views = cut_to_fit(
                [column[index] for column in texts], room, in_windows, self.state.cuts_start
            )
            if labels is not None and len(views) > _MOST_WINDOWS:
                # All of an example's activations wait for its gradient, so it gets a sample.
                drawn = rng().permutation(len(views)) if rng else range(len(views))
                views = [views[number] for number in sorted(drawn[:_MOST_WINDOWS])]
            sequences = [
                family.frame(self.tokenizer, parts[::order]) for parts in views for order in orders
            ]
            return Example(sequences, labels[index] if labels is not None else None)

        lengths = np.sum([column.lengths for column in texts], axis=0)
        sizes = (np.minimum(lengths, room) + overhead) * len(orders)
        if in_windows:
            for index in np.flatnonzero(lengths > room).tolist():
                sizes[index] = sum(sequence.size for sequence in build(index).sequences)
        else:
            advice = "; see --long-texts" * isinstance(self.options, WindowOptions)
            report_cut(lengths > room, "inputs", limit, advice)
        return Examples(sizes, build, sparse=not self.reads_every_token)
