"""Attention plans: who sees whom, and with which kernel.

One rule covers every objective. A key is visible when it is in the query's sequence and its rank
is not above the query's.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.attention import attention
from lmkit.kernels.devices import to_device, traits_of
from lmkit.nn.packed import NEVER_A_KEY, Packed, starts_of

Projection = Callable[[Tensor], Tensor]
"""Source states (rows, width) to keys and values (rows, 2, heads, head width)."""


class Plan(Protocol):
    """What a block needs in order to attend. Results are (rows, heads, head width)."""

    def attend(self, layer: int, qkv: Tensor, rate: float) -> Tensor:
        """Self-attention; `qkv` is (rows, 3, heads, head width)."""

    def attend_source(self, layer: int, query: Tensor, project: Projection, rate: float) -> Tensor:
        """Attention to the encoder's states; `query` is (rows, 1, heads, head width)."""


def as_bias(visible: np.ndarray, device: torch.device) -> Tensor | None:
    """(sequences, queries, keys) of booleans, as the kernel takes them. None if all are seen."""
    if visible.all():
        return None
    return torch.where(to_device(visible, device), 0.0, -torch.inf).unsqueeze(1)


def group_by_length(lengths: np.ndarray, device: torch.device) -> list[np.ndarray]:
    """Split sequence numbers into groups of similar length, longest first."""
    traits, remaining, groups = traits_of(device), np.argsort(-lengths, kind="stable"), []
    while len(remaining):
        longest = lengths[remaining[0]]
        allowance = traits.padding_per_group if longest <= traits.longest_padded else 0
        size = np.cumsum(longest - lengths[remaining]).searchsorted(allowance, "right")
        groups.append(remaining[:size])
        remaining = remaining[size:]
    return groups


class Padding:
    """Moves packed rows into one rectangle per group, and back."""

    def __init__(self, lengths: np.ndarray, groups: list[np.ndarray], device: torch.device) -> None:
        starts = starts_of(lengths)
        self.rows: list[np.ndarray] = []
        self.real: list[np.ndarray] = []
        for members in groups:
            columns, size = np.arange(lengths[members].max()), lengths[members, None]
            # Padding repeats a sequence's last row, so that it is always finite.
            self.rows.append(starts[members, None] + np.minimum(columns, size - 1))
            self.real.append(columns < size)
        gather = np.concatenate([rows.ravel() for rows in self.rows])
        real = np.flatnonzero(np.concatenate([real.ravel() for real in self.real]))
        self._in_place = np.array_equal(gather, np.arange(len(real)))
        self._gather = to_device(gather, device)
        self._restore = to_device(real[np.argsort(gather[real])], device)

    def pad(self, x: Tensor) -> list[Tensor]:
        """(rows, parts, heads, head width) to (parts, sequences, heads, length, head width)."""
        padded = x if self._in_place else x.index_select(0, self._gather)
        pieces = padded.split([rows.size for rows in self.rows]) if len(self.rows) > 1 else [padded]
        return [
            piece.unflatten(0, rows.shape).permute(2, 0, 3, 1, 4)
            for piece, rows in zip(pieces, self.rows, strict=True)
        ]

    def unpad(self, groups: list[Tensor]) -> Tensor:
        """(sequences, heads, length, head width) for each group to (rows, heads, head width)."""
        padded = join(groups)
        return padded if self._in_place else padded.index_select(0, self._restore)


def join(groups: list[Tensor]) -> Tensor:
    rows = [group.transpose(1, 2).flatten(0, 1) for group in groups]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


class Source:
    """The encoder's states, grouped for a decoder whose sequences have `query_lengths`."""

    def __init__(self, states: Tensor, lengths: np.ndarray, query_lengths: np.ndarray) -> None:
        groups = group_by_length(lengths, states.device)
        self.states = states
        self.keys = Padding(lengths, groups, states.device)
        self.queries = Padding(query_lengths, groups, states.device)
        self.biases = [as_bias(real[:, None], states.device) for real in self.keys.real]

    def attend(self, query: Tensor, keys_values: list[Tensor], rate: float) -> Tensor:
        groups = zip(self.queries.pad(query), keys_values, self.biases, strict=True)
        return self.queries.unpad([attention(q, k, v, bias, rate) for (q,), (k, v), bias in groups])


class WholeSequences:
    """The plan for training and encoding, where every token is present at once."""

    def __init__(self, tokens: Packed, causal: bool, source: Source | None = None) -> None:
        device = tokens.ids.device
        self.source = source
        self.padding = Padding(tokens.lengths, group_by_length(tokens.lengths, device), device)
        self._causal = causal and tokens.ranks is None
        self._biases = [
            self._bias(rows, real, tokens.ranks, device)
            for rows, real in zip(self.padding.rows, self.padding.real, strict=True)
        ]

    def _bias(
        self, rows: np.ndarray, real: np.ndarray, ranks: np.ndarray | None, device: torch.device
    ) -> Tensor | None:
        if ranks is None:
            # Padding is on the right, where no real causal query looks.
            return None if self._causal else as_bias(real[:, None], device)
        as_query, as_key = ranks[:, rows]
        return as_bias(np.where(real, as_key, NEVER_A_KEY)[:, None] <= as_query[..., None], device)

    def attend(self, layer: int, qkv: Tensor, rate: float) -> Tensor:
        groups = zip(self.padding.pad(qkv), self._biases, strict=True)
        return self.padding.unpad(
            [attention(q, k, v, bias, rate, self._causal) for (q, k, v), bias in groups]
        )

    def attend_source(self, layer: int, query: Tensor, project: Projection, rate: float) -> Tensor:
        assert self.source is not None
        return self.source.attend(query, self.source.keys.pad(project(self.source.states)), rate)
