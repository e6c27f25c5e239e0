"""Attention plans: who sees whom, and with which kernel.

One rule covers every objective. A key is visible when it is in the query's sequence and its rank
is not above the query's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lmkit.kernels.attention import attention
from lmkit.kernels.cpu import native
from lmkit.kernels.cpu.attention import native_attention
from lmkit.kernels.cuda.flash_attention import (
    SequenceOffsets,
    flash_attention,
    has_flash,
    takes_flash,
)
from lmkit.kernels.dropout import Dropout
from lmkit.kernels.offsets import sequence_offsets
from lmkit.nn.packed import NEVER_A_KEY, PackedTokens, starts_of
from lmkit.nn.positions import DistanceBias
from lmkit.runtime.devices import to_device, traits_of

Qkv = tuple[Tensor, ...]
"""Queries, keys and values."""
Projection = Callable[[Tensor], Iterable[Tensor]]
"""From the source's states to its keys and its values."""
Bias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and each key's position less each query's, to what is added to the scores."""

_QUERIES_PER_RUN = 64


class AttentionRule(Dropout):
    """What a block asks of attention: dropout at `rate` on its weights, and the following.

    `scale` multiplies the scores, in the place of one over the root of the head width. A key more
    than `window` positions from a query is hidden from it.
    """

    in_bf16 = False
    """The native kernel may round to bf16, as the layers around it are no more exact."""

    def __init__(self, rate: float, scale: float | None = None, window: int | None = None) -> None:
        super().__init__(rate)
        self.scale, self.window = scale, window


@dataclass
class AttentionMask:
    """Who sees whom in one rectangle of (sequences, queries, keys), before any block's rule."""

    blocking_bias: Tensor | None
    causal: bool = False
    positions: tuple[Tensor | np.ndarray, ...] = ()
    """Of the queries and of the keys, where they belong to one text. One row may serve for all."""
    _distances: Tensor | None = None
    _within: dict[int, Tensor] = field(default_factory=dict)

    def attend(self, qkv: Qkv, rule: AttentionRule, bias: Bias | None = None) -> Tensor:
        (query, key, value), added = qkv, self.blocking_bias
        if self.positions and rule.window is not None:
            added = self._windowed(rule.window, query.device)
        if bias:
            own = bias(query, key, self._distances_on(query.device))
            added = own if added is None else added + own
        return attention(query, key, value, added, rule.active_rate, self.causal, rule.scale)

    def _distances_on(self, device: torch.device) -> Tensor:
        if self._distances is None:
            query_side, key_side = (to_device(each, device) for each in self.positions)
            self._distances = key_side[:, None, None] - query_side[:, None, :, None]
        return self._distances

    def _windowed(self, window: int, device: torch.device) -> Tensor:
        if window not in self._within:
            # Not minus infinity, as a row of padding may have no real key within its reach.
            far = torch.where(self._distances_on(device).abs() <= window, 0.0, -30_000.0)
            self._within[window] = far if self.blocking_bias is None else self.blocking_bias + far
        return self._within[window]


class AttentionPlan(Protocol):
    """Who attends to whom, and by which kernel. Tensors are (rows, heads, head width)."""

    def attend(self, layer: int, qkv: Qkv, rule: AttentionRule, bias: Bias | None = None) -> Tensor:
        """Self-attention."""

    def cross_attend(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        """Attention to the encoder's states."""


def added_at(distances: Tensor, window: int | None, bias: Bias | None) -> Tensor:
    """All that is added to a score by the distance alone, for (1, 1, queries, keys) of them."""
    is_far = distances.abs() > (torch.inf if window is None else window)
    added = torch.where(is_far, -torch.inf, 0.0)
    return added + bias.at(distances) if isinstance(bias, DistanceBias) else added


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


class SlidingWindow:
    """Attention within a window, at a cost in proportion to the length.

    The packed rows are cut into short runs of queries, and each run is given the keys around it.
    """

    def __init__(self, tokens: PackedTokens, window: int, causal: bool) -> None:
        owners = np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)
        self._window, self._extra = window, -len(owners) % _QUERIES_PER_RUN
        self._keys = _QUERIES_PER_RUN + 2 * window
        owners = np.pad(owners, (window, self._extra + window), constant_values=-1)
        key_side = sliding_window_view(owners, self._keys)[::_QUERIES_PER_RUN, None]
        query_side = key_side[:, 0, window : window + _QUERIES_PER_RUN, None]
        distances = np.arange(self._keys) - window - np.arange(_QUERIES_PER_RUN)[:, None]
        near = (-window <= distances) & (distances <= (0 if causal else window))
        self._mask = AttentionMask(as_bias((query_side == key_side) & near, tokens.ids.device))

    def attend(self, qkv: Qkv, rule: AttentionRule) -> Tensor:
        query, key, value = qkv
        runs = F.pad(query, (0, 0, 0, 0, 0, self._extra)).unflatten(0, (-1, _QUERIES_PER_RUN))
        margins = (0, 0, 0, 0, self._window, self._extra + self._window)
        key, value = (
            F.pad(x, margins).unfold(0, self._keys, _QUERIES_PER_RUN).mT for x in (key, value)
        )
        return join([self._mask.attend((runs.transpose(1, 2), key, value), rule)])[: len(query)]


class EncodedSource:
    """The encoder's states, for a decoder whose sequences have `query_lengths`."""

    def __init__(self, states: Tensor, lengths: np.ndarray, query_lengths: np.ndarray) -> None:
        self._states, self._lengths, self._offsets = states, (query_lengths, lengths), None
        if has_flash(device := states.device):
            self._offsets = (
                SequenceOffsets.of(query_lengths, device),
                SequenceOffsets.of(lengths, device),
            )

    @cached_property
    def _rectangles(self) -> tuple[Padding, Padding, list[AttentionMask]]:
        groups = group_by_length(self._lengths[1], device := self._states.device)
        queries, keys = (Padding(each, groups, device) for each in self._lengths)
        return queries, keys, [AttentionMask(as_bias(real[:, None], device)) for real in keys.real]

    def attend(self, query: Tensor, project: Projection, rule: AttentionRule) -> Tensor:
        qkv, rate = (query, *project(self._states)), rule.active_rate
        if self._offsets and takes_flash(query):
            return flash_attention(qkv, self._offsets, rate, False, rule.scale)
        if native.kernels_for(query):
            return native_attention(qkv, self._lengths, rate, False, rule.scale)
        queries, keys, masks = self._rectangles
        groups = zip(masks, queries.pad(query), *map(keys.pad, qkv[1:]), strict=True)
        return queries.unpad([mask.attend((q, k, v), rule) for mask, q, k, v in groups])


class PaddedAttention:
    """The plan of an exported graph. Its rows are one padded rectangle, of any size."""

    def __init__(self, is_real: Tensor, causal: bool) -> None:
        self._shape, places = is_real.shape, torch.arange(is_real.size(1))[None]
        hidden = torch.where(is_real > 0, 0.0, -torch.inf)[:, None, None]
        self._mask = AttentionMask(hidden, causal, (places, places))

    def attend(self, layer: int, qkv: Qkv, rule: AttentionRule, bias: Bias | None = None) -> Tensor:
        padded = tuple(x.unflatten(0, self._shape).transpose(1, 2) for x in qkv)
        return join([self._mask.attend(padded, rule, bias)])

    def cross_attend(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        raise NotImplementedError


class PackedAttention:
    """The plan for training and encoding, where every token is present at once."""

    def __init__(
        self, tokens: PackedTokens, causal: bool, source: EncodedSource | None = None
    ) -> None:
        self._tokens, self.causal, self._source = tokens, causal, source
        is_plain = tokens.ranks is None and has_flash(tokens.ids.device)
        self._offsets = SequenceOffsets.of(tokens.lengths, tokens.ids.device) if is_plain else None
        self._windows: dict[int, SlidingWindow] = {}

    @property
    def needs_no_padding(self) -> bool:
        return self._offsets is not None

    @cached_property
    def edges(self) -> np.ndarray | None:
        """Of the sequences, if nothing but those and `causal` decides who sees whom."""
        return sequence_offsets(self._tokens.lengths) if self._tokens.ranks is None else None

    @cached_property
    def padding(self) -> Padding:
        lengths, device = self._tokens.lengths, self._tokens.ids.device
        return Padding(lengths, group_by_length(lengths, device), device)

    @cached_property
    def _masks(self) -> list[AttentionMask]:
        device, ranks, masks = self._tokens.ids.device, self._tokens.ranks, []
        positions: Iterable[Any]
        if self._tokens.in_order:
            positions = (np.arange(rows.shape[1])[None] for rows in self.padding.rows)
        else:
            positions = (x[..., 0] for x in self.padding.pad(self._tokens.positions[:, None]))
        for rows, real, places in zip(self.padding.rows, self.padding.real, positions, strict=True):
            if ranks is None:
                # Padding is on the right, where no real causal query looks.
                hidden = None if self.causal else as_bias(real[:, None], device)
            else:
                as_query, as_key = ranks[0, rows], np.where(real, ranks[1, rows], NEVER_A_KEY)
                hidden = as_bias(as_key[:, None] <= as_query[..., None], device)
            masks.append(AttentionMask(hidden, self.causal and ranks is None, (places, places)))
        return masks

    def attend(self, layer: int, qkv: Qkv, rule: AttentionRule, bias: Bias | None = None) -> Tensor:
        rate, causal, scale, window = rule.active_rate, self.causal, rule.scale, rule.window
        if self._offsets and not bias and takes_flash(qkv[0]):
            return flash_attention(qkv, (self._offsets, self._offsets), rate, causal, scale, window)
        if self._tokens.ranks is None and native.kernels_for(qkv[0]):
            lengths = self._tokens.lengths
            settings = ((lengths, lengths), rate, causal, scale, rule.in_bf16)
            if not bias and window is None:
                return native_attention(qkv, *settings)
            is_by_distance = self._tokens.in_order and isinstance(bias, DistanceBias | None)
            if is_by_distance and not (rate or torch.is_grad_enabled()):
                distances = torch.arange(1 - (longest := int(lengths.max())), longest)
                added = added_at(distances.view(1, 1, 1, -1), window, bias)
                return native_attention(qkv, *settings, added[0, :, 0], window)
        if not bias and window is not None and (sliding := self._sliding_window(window)):
            return sliding.attend(qkv, rule)
        groups = zip(self._masks, *map(self.padding.pad, qkv), strict=True)
        return self.padding.unpad([mask.attend((q, k, v), rule, bias) for mask, q, k, v in groups])

    def _sliding_window(self, window: int) -> SlidingWindow | None:
        """None where a mask over all pairs is needed, or is no larger."""
        tokens = self._tokens
        is_plain = tokens.in_order and tokens.ranks is None
        if (
            window not in self._windows
            and is_plain
            and tokens.lengths.max() > _QUERIES_PER_RUN + 2 * window
        ):
            self._windows[window] = SlidingWindow(tokens, window, self.causal)
        return self._windows.get(window)

    def cross_attend(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        assert self._source is not None
        return self._source.attend(query, project, rule)
