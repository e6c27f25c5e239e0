"""Attention plans for decoding, which keep keys and values from step to step.

Beams are extra queries on their input's keys. An input's cache holds the entries of all its
beams, and a mask lets each beam see its own ancestors, so that nothing is copied when beams branch.
"""

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.attention import lay_out_for_few_queries
from lmkit.kernels.devices import to_device
from lmkit.nn.attention import (
    AttentionRule,
    Bias,
    EncodedSource,
    Mask,
    Padding,
    Projection,
    WholeSequences,
    as_bias,
    group_by_length,
    join,
)
from lmkit.nn.packed import Packed

_STEPS_OF_ROOM = 16


class SourceCache:
    """The encoder's keys and values, once per input. Inputs come longest first."""

    def __init__(self, states: Tensor, lengths: np.ndarray) -> None:
        groups = group_by_length(lengths, states.device)
        self._states = states
        self._padding = Padding(lengths, groups, states.device)
        self._sizes = [len(group) for group in groups]
        self._masks = [Mask(as_bias(real[:, None], states.device)) for real in self._padding.real]
        self._layers: list[list[tuple[Tensor, Tensor]]] = []

    def attend(self, layer: int, query: Tensor, project: Projection, rule: AttentionRule) -> Tensor:
        """`query` is (inputs, heads, beams, head width)."""
        if layer == len(self._layers):
            padded = zip(*map(self._padding.pad, project(self._states)), strict=True)
            self._layers.append([(lay_out_for_few_queries(k), v.contiguous()) for k, v in padded])
        groups = zip(query.split(self._sizes), self._layers[layer], self._masks, strict=True)
        return join([mask.attend(q, k, v, rule) for q, (k, v), mask in groups])

    def keep(self, kept: np.ndarray) -> None:
        for number, part in reversed(list(enumerate(np.split(kept, np.cumsum(self._sizes)[:-1])))):
            if not part.any():
                del self._sizes[number], self._masks[number]
                for groups in self._layers:
                    del groups[number]
            elif not part.all():
                members = to_device(np.flatnonzero(part), self._states.device)
                self._sizes[number] = len(members)
                if (hidden := self._masks[number].blocking_bias) is not None:
                    self._masks[number] = Mask(hidden[members])
                for groups in self._layers:
                    keys, values = groups[number]
                    groups[number] = keys[members], values[members]


class Cache:
    """The plan for one step. Rows are ordered by input, then stream, then beam.

    Only the first stream's rows become keys. A second holds two-stream attention's queries.
    """

    def __init__(self, inputs: int, beams: int, steps: int, source: SourceCache | None) -> None:
        self._beams, self._steps, self._source = beams, steps, source
        self._layers: list[Tensor] = []
        """Each is (inputs, 2, heads, capacity, head width)."""
        self._visible = np.zeros((inputs, beams, 0), bool)
        self._positions = np.zeros((inputs, 0), int)
        self._mask = Mask(None)
        self._capacity = 0

    def start_with(self, layers: list[Tensor], real: np.ndarray) -> None:
        """Take over the prompts' keys and values; `real` is (inputs, longest prompt)."""
        self._layers = layers
        self._visible = np.repeat(real[:, None], self._beams, axis=1)
        self._positions = np.indices(real.shape)[1]

    def begin_step(self, positions: np.ndarray, device: torch.device) -> None:
        """`positions` is (inputs, streams x beams)."""
        if self._visible.shape[2] + self._beams > self._capacity:
            self._make_room(device)
        itself = np.broadcast_to(
            np.eye(self._beams, dtype=bool), (len(self._visible), self._beams, self._beams)
        )
        self._visible = np.concatenate([self._visible, itself], axis=2)
        self._positions = np.concatenate([self._positions, positions[:, : self._beams]], axis=1)
        hidden = as_bias(np.tile(self._visible, (1, positions.shape[1] // self._beams, 1)), device)
        self._mask = Mask(hidden, positions=(positions, self._positions))
        self._steps -= 1

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: AttentionRule,
        bias: Bias | None = None,
    ) -> Tensor:
        inputs, _, used = self._visible.shape
        query, key, value = (
            x.unflatten(0, (inputs, -1)).transpose(1, 2) for x in (query, key, value)
        )
        if layer == len(self._layers):
            self._layers.append(key.new_empty(inputs, 2, key.size(1), self._capacity, key.size(3)))
        keys, values = self._layers[layer][:, :, :, :used].unbind(1)
        keys[:, :, -self._beams :] = key[:, :, : self._beams]
        values[:, :, -self._beams :] = value[:, :, : self._beams]
        return join([self._mask.attend(query, keys, values, rule, bias)])

    def attend_source(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        assert self._source is not None
        query = query.unflatten(0, (-1, self._beams)).transpose(1, 2)
        return self._source.attend(layer, query, project, rule)

    def _make_room(self, device: torch.device) -> None:
        """Most beams die out within a few steps. Their entries go as the cache is made anew."""
        live = self._visible.any(1)
        used = int(live.sum(1).max())
        order = np.argsort(~live, axis=1, kind="stable")[:, :used]
        self._visible = np.take_along_axis(self._visible, order[:, None], axis=2)
        self._positions = np.take_along_axis(self._positions, order, axis=1)
        room = min(max(_STEPS_OF_ROOM * self._beams, used // 2), self._steps * self._beams)
        self._capacity = used + room
        if not self._layers:
            return
        inputs, _, heads, before, size = self._layers[0].shape
        starts = torch.arange(inputs * 2 * heads, device=device).view(inputs, -1, 1) * before
        rows = (starts + to_device(np.pad(order, ((0, 0), (0, room))), device)[:, None]).flatten()
        for number, old in enumerate(self._layers):
            kept = old.reshape(-1, size).index_select(0, rows)
            self._layers[number] = kept.view(inputs, 2, heads, -1, size)

    def follow(self, parents: np.ndarray, kept: np.ndarray) -> None:
        """Each beam continues one of its input's beams. Inputs that are not `kept` leave."""
        self._visible = np.take_along_axis(self._visible, parents[:, :, None], axis=1)
        if kept.all():
            return
        self._visible, self._positions = self._visible[kept], self._positions[kept]
        used, staying = self._visible.shape[2], np.flatnonzero(kept).tolist()
        for number, entries in enumerate(self._layers):
            for new, old in enumerate(staying):
                if new != old:
                    entries[new, :, :, :used] = entries[old, :, :, :used]
            self._layers[number] = entries[: len(staying)]
        if self._source is not None:
            self._source.keep(kept)


class Prefill(WholeSequences):
    """Reads prompts in one pass, and keeps their keys and values for a `Cache`."""

    def __init__(self, tokens: Packed, causal: bool, source: EncodedSource | None) -> None:
        super().__init__(tokens, causal, source)
        everyone = np.arange(len(tokens.lengths))
        self.rectangle = Padding(tokens.lengths, [everyone], tokens.ids.device)
        self.layers: list[Tensor] = []

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: AttentionRule,
        bias: Bias | None = None,
    ) -> Tensor:
        self.layers.append(torch.stack([*self.rectangle.pad(key), *self.rectangle.pad(value)], 1))
        return super().attend(layer, query, key, value, rule, bias)
