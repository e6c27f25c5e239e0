"""Attention plans: who sees whom, and with which kernel.

One rule covers every objective. A key is visible when it is in the query's sequence and its rank
is not above the query's.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.attention import attention
from lmkit.kernels.devices import to_device, traits_of
from lmkit.kernels.dropout import Dropout
from lmkit.kernels.flash import Spans, flash_attention, has_flash, takes_flash
from lmkit.nn.packed import NEVER_A_KEY, Packed, starts_of

Projection = Callable[[Tensor], Iterable[Tensor]]
"""From the source's states to its keys and its values."""


class AttentionRule(Dropout):
    """What a block asks of attention: dropout at `rate` on its weights, and the following.

    `scale` multiplies the scores, in the place of one over the root of the head width. A key more
    than `window` positions from a query is hidden from it. `bias` is added to the scores: it gets
    the queries, the keys and each key's position less each query's, and gives one for each pair.
    """

    def __init__(
        self,
        rate: float,
        scale: float | None = None,
        window: int | None = None,
        bias: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(rate)
        self.scale, self.window, self.bias = scale, window, bias


class Mask(NamedTuple):
    """Who sees whom in one rectangle of (sequences, queries, keys), before any block's rule."""

    blocking_bias: Tensor | None
    causal: bool = False
    positions: tuple[Tensor | np.ndarray, ...] = ()
    """Of the queries and of the keys, where they belong to one text."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        bias = self.blocking_bias
        if self.positions and (rule.bias or rule.window is not None):
            of_query, of_key = (to_device(each, query.device) for each in self.positions)
            distances = of_key[:, None, None] - of_query[:, None, :, None]
            own = rule.bias(query, key, distances) if rule.bias else query.new_zeros(())
            if rule.window is not None:
                own = own.where(distances.abs() <= rule.window, -torch.inf)
            bias = own if bias is None else bias + own
        return attention(query, key, value, bias, rule.active_rate, self.causal, rule.scale)


class Plan(Protocol):
    """Decides how a block attends. Tensors in and out are (rows, heads, head width)."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
    ) -> Tensor:
        """Self-attention."""

    def attend_source(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        """Attention to the encoder's states."""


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
        """(rows, ..., head width) to (sequences, ..., length, head width) for each group."""
        padded = x if self._in_place else x.index_select(0, self._gather)
        pieces = padded.split([rows.size for rows in self.rows]) if len(self.rows) > 1 else [padded]
        return [
            piece.unflatten(0, rows.shape).movedim(1, -2)
            for piece, rows in zip(pieces, self.rows, strict=True)
        ]

    def unpad(self, groups: list[Tensor]) -> Tensor:
        """(sequences, heads, length, head width) for each group to (rows, heads, head width)."""
        padded = join(groups)
        return padded if self._in_place else padded.index_select(0, self._restore)


def join(groups: list[Tensor]) -> Tensor:
    rows = [group.transpose(1, 2).flatten(0, 1) for group in groups]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


class EncodedSource:
    """The encoder's states, for a decoder whose sequences have `query_lengths`."""

    def __init__(self, states: Tensor, lengths: np.ndarray, query_lengths: np.ndarray) -> None:
        self._states, self._lengths, self._spans = states, (query_lengths, lengths), None
        if has_flash(device := states.device):
            self._spans = Spans.of(query_lengths, device), Spans.of(lengths, device)

    @cached_property
    def _rectangles(self) -> tuple[Padding, Padding, list[Mask]]:
        groups = group_by_length(self._lengths[1], device := self._states.device)
        queries, keys = (Padding(each, groups, device) for each in self._lengths)
        return queries, keys, [Mask(as_bias(real[:, None], device)) for real in keys.real]

    def attend(self, query: Tensor, project: Projection, rule: AttentionRule) -> Tensor:
        entries = project(self._states)
        if self._spans and takes_flash(query):
            return flash_attention(
                [query, *entries], self._spans, rule.active_rate, False, rule.scale
            )
        queries, keys, masks = self._rectangles
        groups = zip(masks, queries.pad(query), *map(keys.pad, entries), strict=True)
        return queries.unpad([mask.attend(q, k, v, rule) for mask, q, k, v in groups])


class WholeSequences:
    """The plan for training and encoding, where every token is present at once."""

    def __init__(self, tokens: Packed, causal: bool, source: EncodedSource | None = None) -> None:
        self._tokens, self._causal, self._source = tokens, causal, source
        is_plain = tokens.ranks is None and has_flash(tokens.ids.device)
        self._spans = Spans.of(tokens.lengths, tokens.ids.device) if is_plain else None

    @property
    def needs_no_padding(self) -> bool:
        return self._spans is not None

    @cached_property
    def padding(self) -> Padding:
        lengths, device = self._tokens.lengths, self._tokens.ids.device
        return Padding(lengths, group_by_length(lengths, device), device)

    @cached_property
    def _masks(self) -> list[Mask]:
        device, ranks, masks = self._tokens.ids.device, self._tokens.ranks, []
        positions = (each[..., 0] for each in self.padding.pad(self._tokens.positions[:, None]))
        for rows, real, places in zip(self.padding.rows, self.padding.real, positions, strict=True):
            if ranks is None:
                # Padding is on the right, where no real causal query looks.
                hidden = None if self._causal else as_bias(real[:, None], device)
            else:
                as_query, as_key = ranks[0, rows], np.where(real, ranks[1, rows], NEVER_A_KEY)
                hidden = as_bias(as_key[:, None] <= as_query[..., None], device)
            masks.append(Mask(hidden, self._causal and ranks is None, (places, places)))
        return masks

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
    ) -> Tensor:
        if self._spans and not rule.bias and takes_flash(query):
            wanted = (rule.active_rate, self._causal, rule.scale, rule.window)
            return flash_attention((query, key, value), (self._spans, self._spans), *wanted)
        groups = zip(self._masks, *map(self.padding.pad, (query, key, value)), strict=True)
        return self.padding.unpad([mask.attend(q, k, v, rule) for mask, q, k, v in groups])

    def attend_source(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        assert self._source is not None
        return self._source.attend(query, project, rule)
