"""Sequences laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.runtime.devices import to_device

NEVER_A_KEY = np.iinfo(np.int32).max
"""The key rank of a row that no query sees."""


@dataclass(frozen=True)
class PackedTokens:
    """A batch of sequences with no padding. Each tensor has one entry per token.

    Lengths and ranks stay on the host, so that planning attention never waits for a GPU.
    """

    ids: Tensor
    positions: Tensor
    segments: Tensor
    lengths: np.ndarray
    ranks: np.ndarray | None = None
    """(2, tokens): each token's rank as a query and as a key. None: the model's usual order."""
    wanted: Tensor | None = None
    """The only rows whose last states are read, each listed once. None: all of them."""
    in_order: bool = False
    """Within each sequence, positions are known to rise by one from row to row."""
    source_lengths: np.ndarray | None = None
    """Where the sequences are windows of sources: the tokens in all of each source's windows."""

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int] | np.ndarray]) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences])
        ids = as_indices(np.concatenate(sequences))
        positions = np.arange(len(ids)) - np.repeat(starts_of(lengths), lengths)
        return cls(ids, as_indices(positions), torch.zeros_like(ids), lengths, in_order=True)

    @property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths)

    @property
    def whole_lengths(self) -> np.ndarray:
        """The states that each of a decoder's sequences attends to."""
        return self.lengths if self.source_lengths is None else self.source_lengths

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            ids=to_device(self.ids, device),
            positions=to_device(self.positions, device),
            segments=to_device(self.segments, device),
            wanted=None if self.wanted is None else to_device(self.wanted, device),
        )


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def as_indices(values: np.ndarray | Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64))


def pooled(states: Tensor, lengths: np.ndarray, how: str = "mean") -> Tensor:
    """The mean or max of each sequence's rows."""
    rows = torch.arange(len(states), device=states.device)
    starts = to_device(starts_of(lengths), states.device)
    return F.embedding_bag(rows, states.float(), starts, mode=how)
