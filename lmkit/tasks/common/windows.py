"""Reads a text that is too long for a model in windows, and pools what the model makes of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom, Sequence, joined
from lmkit.engine.engine import Engine
from lmkit.generation.config import LONG_TEXTS
from lmkit.models.model import Model
from lmkit.nn.packed import pooled
from lmkit.options import option
from lmkit.runtime.devices import to_device, to_host
from lmkit.tasks.common.lengths import LengthOptions, truncate_pair

TOKENS_AT_ONCE = 8192
"""The most of one text whose activations are held together."""
SEE_LONG_TEXTS = "; see --long-texts"

Pool = Callable[[Model, Tensor, Batch], Tensor]
"""Makes a row for each of a batch's sequences from the hidden states."""
Finish = Callable[[Model, Tensor, np.ndarray], Iterable[Tensor]]
"""Makes each example's output from a row for each text, and each example's number of texts."""


@dataclass(frozen=True)
class CutOptions:
    """Long inputs"""

    long_texts: Literal["cut", "windows"] = option("windows", LONG_TEXTS)


@dataclass(frozen=True)
class WindowOptions(CutOptions, LengthOptions):
    """Long inputs"""


@dataclass(frozen=True)
class Windowing:
    """How one text, or a pair, is fitted into `room` tokens."""

    room: int
    long_texts: str
    cuts_start: bool = False
    is_training: bool = False

    @property
    def cuts(self) -> bool:
        return self.long_texts == "cut"

    def windows(
        self, texts: list[np.ndarray], prompt: int = 0, rng: LazyRandom | None = None
    ) -> list[list[np.ndarray]]:
        """They overlap by half, and each starts with the text's first `prompt` tokens."""
        if sum(map(len, texts)) <= self.room:
            return [texts]
        prompt = 0 if self.cuts else min(prompt, self.room // 2)
        opening, texts = texts[0][:prompt], [texts[0][prompt:], *texts[1:]]
        kept = truncate_pair(len(texts[0]), sum(map(len, texts[1:])), self.room - prompt)
        parts = [(text, size, len(text) - size) for text, size in zip(texts, kept, strict=False)]
        if self.cuts:
            return [[text[spare * self.cuts_start :][:size] for text, size, spare in parts]]
        steps = max(-(-2 * spare // max(size, 2)) for _, size, spare in parts)
        views = (
            [x[spare * n // steps :][:size] for x, size, spare in parts]
            for n in self._chosen(steps + 1, rng)
        )
        return [
            [joined(opening, first), *others] if prompt else [first, *others]
            for first, *others in views
        ]

    def _chosen(self, count: int, rng: LazyRandom | None) -> Iterable[int]:
        """All of a text's activations wait for its gradient, so training takes an even sample."""
        most = max(TOKENS_AT_ONCE // self.room, 2)
        if not self.is_training or count <= most:
            return range(count)
        return ((np.arange(most) + (rng().random() if rng else 0)) * count // most).astype(int)


def as_windows(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Marks the sequences as those of one text."""
    first, *others = sequences
    return [first, *(replace(each, is_later_window=True) for each in others)]


def mean_over_windows(rows: Tensor, batch: Batch) -> Tensor:
    """A row for each text, from one for each sequence."""
    return rows if batch.opens_text.all() else pooled(rows, batch.window_counts)


def pooled_outputs(
    engine: Engine, examples: Examples, pool: Pool, finish: Finish
) -> list[np.ndarray]:
    """Each example's output, averaged over the models, however many windows it has."""

    def read(model: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
        rows = mean_over_windows(pool(model, states, batch), batch)
        return finish(model, rows, batch.text_counts)

    limit = engine.forward_queue.limits.tokens or engine.placement.traits.tokens_per_pass
    if not (is_long := (examples.sizes > limit) & examples.has_windows).any():
        return engine.outputs(examples, read)
    engine.caller.admit_tokens(int(examples.sizes.sum()))
    short = examples.select(np.flatnonzero(~is_long))
    found = iter(engine.outputs(short, read) if len(short) else ())
    return [
        _in_several_passes(engine, examples, index, pool, finish) if long else next(found)
        for index, long in enumerate(is_long.tolist())
    ]


@torch.no_grad()
def _in_several_passes(
    engine: Engine, examples: Examples, index: int, pool: Pool, finish: Finish
) -> np.ndarray:
    """Each window is an example of its own, and `finish` waits for all of them."""
    sequences, models = examples.example(0, 0, index).sequences, engine.models
    windows = Examples.of([Example([replace(x, is_later_window=False)]) for x in sequences])

    def in_own_place(model: Model, states: Tensor, batch: Batch) -> Tensor:
        """The engine averages over its models, and each one's head needs its own rows."""
        rows = pool(model, states, batch) * len(models)
        return torch.stack([rows * (each is model) for each in models], 1)

    found = np.array(engine.outputs(replace(windows, sparse=examples.sparse), in_own_place))
    texts = np.split(found, np.flatnonzero([not x.is_later_window for x in sequences])[1:])
    means = np.array([text.mean(0, np.float64) for text in texts], np.float32)
    rows = to_device(means, engine.placement.device).unbind(1)
    counts = np.array([len(texts)])
    outputs = [
        x for model, own in zip(models, rows, strict=True) for x in finish(model, own, counts)
    ]
    return to_host([torch.stack(outputs).float().mean(0)])[0]
