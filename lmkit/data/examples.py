"""What a model is given: examples one by one, and batches of them without padding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lmkit.data.sizes import Sizes, derangement
from lmkit.nn.packed import NEVER_A_KEY, PackedTokens, as_indices, starts_of
from lmkit.runtime.devices import to_device

NO_TARGET = -1
_LOOKED_AT = 4096


@dataclass(frozen=True)
class Sequence:
    """One input of a stack or decoder. Arrays have an entry per token, unless they say."""

    ids: np.ndarray
    targets: np.ndarray | None = None
    """The token to predict at each position, or NO_TARGET."""
    masked: np.ndarray | None = None
    """Which targets the input does not show. None: all of them."""
    segments: np.ndarray | None = None
    positions: np.ndarray | None = None
    ranks: np.ndarray | None = None
    """(2, tokens): see `PackedTokens.ranks`."""
    source: np.ndarray | None = None
    """The encoder's input, of any length."""
    window_starts: tuple[int, ...] = ()
    """Where the source's later windows start. The encoder reads each on its own."""
    is_later_window: bool = False
    """It shows another stretch of the same text as the sequence before it."""
    pooled_position: int = 0
    """The token whose state stands for the whole sequence."""
    continued_from: int = 0
    """In a prompt, where the `continued_ids` start."""

    @property
    def continued_ids(self) -> np.ndarray:
        """The end of a prompt that the output continues, and must not repeat."""
        return self.ids[self.continued_from :]

    @property
    def size(self) -> int:
        """The tokens on the longer side."""
        return max(len(self.ids), 0 if self.source is None else len(self.source))


@dataclass(frozen=True)
class Example:
    """One item of a data set: its sequences, such as one for each choice, and its label."""

    sequences: list[Sequence]
    label: Any = None


@dataclass(frozen=True)
class Examples:
    """A data set whose examples are a pure function of (seed, epoch, index)."""

    sizes: Sizes
    """The tokens on each example's longer side; where noise decides that, its usual bound."""
    build: Callable[[int, "LazyRandom"], Example]
    sparse: bool = False
    """Only the states at targets and pooled positions are read, so the last block skips others."""
    has_windows: bool = False
    """Some are read in windows, and so may be many times as long as the model's positions."""

    @classmethod
    def of(cls, examples: list[Example]) -> Self:
        sizes = [sum(sequence.size for sequence in example.sequences) for example in examples]
        return cls(np.array(sizes, int), lambda index, _: examples[index])

    def __len__(self) -> int:
        return len(self.sizes)

    def example(self, seed: int, epoch: int, index: int) -> Example:
        def make_rng() -> np.random.Generator:
            # As 32-bit words, which NumPy would take longer to convert than to seed with.
            return np.random.default_rng(np.array([seed, epoch, index], "<u8").view("<u4"))

        return self.build(index, make_rng)

    def select(self, indices: np.ndarray) -> "Examples":
        """These examples alone, each as often as it is listed."""
        return replace(
            self, sizes=self.sizes[indices], build=lambda i, rng: self.build(indices[i], rng)
        )

    def with_shuffled_sources(self) -> "Examples":
        """The same examples, each with the source of another."""
        others, sizes = derangement(len(self)), self.sizes[:]

        def build(index: int, rng: LazyRandom) -> Example:
            own, other = self.build(index, rng), self.build(others[index], rng)
            theirs = other.sequences[0]
            moved: dict[str, Any] = {"source": theirs.source, "window_starts": theirs.window_starts}
            return replace(own, sequences=[replace(x, **moved) for x in own.sequences])

        return replace(self, sizes=np.maximum(sizes, sizes[others]), build=build)

    def smallest(self) -> "Batch":
        """A cheap batch, for finding out what batches hold."""
        return self.batch(0, 0, self.sizes[:_LOOKED_AT].argmin(0, keepdims=True))

    def batch(self, seed: int, epoch: int, indices: np.ndarray) -> "Batch":
        return Batch.of([self.example(seed, epoch, int(index)) for index in indices], self.sparse)


LazyRandom = Callable[[], np.random.Generator]
"""Makes an example's own generator. That takes time, which examples without noise can save."""


@dataclass(frozen=True)
class Batch:
    """Examples collated into tensors, with their tokens packed end to end and no padding."""

    tokens: PackedTokens
    source: PackedTokens | None
    target_rows: Tensor
    targets: Tensor
    masked: Tensor | None
    """For each target, whether the input does not show it. None: it shows none of them."""
    masked_count: int
    pooled_rows: Tensor
    """The row of each sequence's pooled position."""
    example_indices: Tensor
    """The example that each sequence belongs to."""
    labels: Tensor
    """The examples' labels, end to end."""
    sequence_counts: np.ndarray
    """The number of sequences in each example."""
    opens_text: np.ndarray
    """For each sequence, whether it is a text's first window, or its only one."""
    target_counts: np.ndarray
    """The number of targets in each sequence."""
    size: int
    """The number of examples."""
    is_labelled: bool

    @classmethod
    def of(cls, examples: list[Example], sparse: bool = False) -> Self:
        sequences = [sequence for example in examples for sequence in example.sequences]
        tokens = pack(sequences)
        targets = _joined(sequences, "targets", lambda size: np.full(size, NO_TARGET))
        rows = np.flatnonzero(targets != NO_TARGET)
        masked = _joined(sequences, "masked", lambda size: np.ones(size, bool))[rows]
        read = tokens.starts + [sequence.pooled_position for sequence in sequences]
        wanted = targets != NO_TARGET
        wanted[read] = True
        if sparse and not wanted.all():
            tokens = replace(tokens, wanted=as_indices(np.flatnonzero(wanted)))
        counts = [len(example.sequences) for example in examples]
        given = [example.label for example in examples if example.label is not None]
        labels = np.hstack(given or [np.zeros(0, int)])
        label_dtype = torch.float32 if labels.dtype.kind == "f" else torch.int64
        return cls(
            tokens=tokens,
            source=pack_sources(sequences),
            target_rows=as_indices(rows),
            targets=as_indices(targets[rows]),
            masked=None if sequences[0].masked is None else torch.from_numpy(masked),
            masked_count=int(masked.sum()),
            pooled_rows=as_indices(read),
            example_indices=as_indices(np.repeat(np.arange(len(examples)), counts)),
            labels=torch.tensor(labels, dtype=label_dtype),
            sequence_counts=np.array(counts),
            opens_text=np.array([not sequence.is_later_window for sequence in sequences]),
            target_counts=np.diff(rows.searchsorted([*tokens.starts, len(targets)])),
            size=len(examples),
            is_labelled=examples[0].label is not None,
        )

    @property
    def window_counts(self) -> np.ndarray:
        """The number of sequences that each text has."""
        return np.diff([*np.flatnonzero(self.opens_text), len(self.opens_text)])

    @property
    def text_counts(self) -> np.ndarray:
        """The number of texts in each example."""
        return np.add.reduceat(self.opens_text.astype(int), starts_of(self.sequence_counts))

    @property
    def input_tokens(self) -> int:
        return len(self.tokens.ids) + (0 if self.source is None else len(self.source.ids))

    def to(self, device: torch.device) -> Self:
        if device == self.targets.device:
            return self
        moved: dict[str, Any] = {
            name: to_device(value, device) if isinstance(value, Tensor) else value.to(device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | PackedTokens)
        }
        return replace(self, **moved)


def pack(sequences: list[Sequence]) -> PackedTokens:
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    ranks = [sequence.ranks for sequence in sequences if sequence.ranks is not None]
    return PackedTokens(
        ids=as_indices(np.concatenate([sequence.ids for sequence in sequences])),
        positions=as_indices(_joined(sequences, "positions", np.arange)),
        segments=as_indices(_joined(sequences, "segments", lambda size: np.zeros(size, int))),
        lengths=lengths,
        ranks=np.concatenate(ranks, axis=1) if ranks else None,
        in_order=all(sequence.positions is None for sequence in sequences),
    )


def pack_sources(sequences: list[Sequence]) -> PackedTokens | None:
    sources = [sequence.source for sequence in sequences if sequence.source is not None]
    if not any(sequence.window_starts for sequence in sequences):
        return PackedTokens.of(sources) if sources else None
    split = map(np.split, sources, (sequence.window_starts for sequence in sequences))
    windows = PackedTokens.of([window for own in split for window in own])
    return replace(windows, source_lengths=np.array(list(map(len, sources))))


def _joined(
    sequences: list[Sequence], name: str, default: Callable[[int], np.ndarray]
) -> np.ndarray:
    parts = ((getattr(sequence, name), len(sequence.ids)) for sequence in sequences)
    return np.concatenate([default(size) if part is None else part for part, size in parts])


def joined(*parts: int | np.ndarray | list[int]) -> np.ndarray:
    """Single tokens and runs of tokens, end to end."""
    runs = [[part] if isinstance(part, int) else part for part in parts]
    return np.concatenate(runs, dtype=np.int64, casting="unsafe")


def with_queries(
    ids: np.ndarray, ranks: np.ndarray, asked: np.ndarray, query: int, rows: int | None = None
) -> Sequence:
    """Two-stream attention: a query row for each position in `asked`.

    A query has its target's position, sees only tokens of lower rank, and is seen by nobody.
    Only the first `rows` tokens get rows of their own, where no query sees the rest.
    """
    content = np.arange(len(ids))[:rows]
    as_query = joined(ranks[content], ranks[asked] - 1)
    as_key = joined(ranks[content], np.full(len(asked), NEVER_A_KEY))
    return Sequence(
        joined(ids[content], np.full(len(asked), query)),
        targets=joined(np.full(len(content), NO_TARGET), ids[asked]),
        positions=joined(content, asked),
        ranks=np.stack([as_query, as_key]),
    )
