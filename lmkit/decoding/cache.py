"""Attention plans for decoding, which keep keys and values from step to step.

Beams are extra queries on their input's keys. An input's cache holds the entries of all its
beams, and a mask lets each beam see its own ancestors, so that nothing is copied when beams branch.
"""

import numpy as np
import torch
from torch import Tensor

from lmkit.nn.attention import (
    Padding,
    Projection,
    Source,
    WholeSequences,
    as_bias,
    attention,
    group_by_length,
    join,
)
from lmkit.nn.packed import Packed, send

_FIRST_STEPS = 64


class SourceCache:
    """The encoder's keys and values, once per input. Inputs come longest first."""

    def __init__(self, states: Tensor, lengths: np.ndarray) -> None:
        groups = group_by_length(lengths, states.device)
        self._states = states
        self._padding = Padding(lengths, groups, states.device)
        self._sizes = [len(group) for group in groups]
        self._biases = [as_bias(real[:, None], states.device) for real in self._padding.real]
        self._layers: list[list[Tensor]] = []

    def attend(self, layer: int, query: Tensor, project: Projection) -> Tensor:
        """`query` is (inputs, heads, beams, head width)."""
        if layer == len(self._layers):
            self._layers.append(
                [kv.contiguous() for kv in self._padding.pad(project(self._states))]
            )
        groups = zip(query.split(self._sizes), self._layers[layer], self._biases, strict=True)
        return join([attention(q, kv[0], kv[1], bias) for q, kv, bias in groups])

    def keep(self, kept: np.ndarray) -> None:
        for number, part in reversed(list(enumerate(np.split(kept, np.cumsum(self._sizes)[:-1])))):
            if not part.any():
                del self._sizes[number], self._biases[number]
                for groups in self._layers:
                    del groups[number]
            elif not part.all():
                members = send(np.flatnonzero(part), self._states.device)
                self._sizes[number] = len(members)
                if (bias := self._biases[number]) is not None:
                    self._biases[number] = bias[members]
                for groups in self._layers:
                    groups[number] = groups[number].index_select(1, members)


class Cache:
    """The plan for one step. Rows are ordered by input, then stream, then beam.

    Only the first stream's rows become keys. A second holds two-stream attention's queries.
    """

    def __init__(
        self, inputs: int, beams: int, streams: int, steps: int, source: SourceCache | None
    ) -> None:
        self._beams, self._streams, self._steps, self._source = beams, streams, steps, source
        self._layers: list[Tensor] = []
        """Each is (2, inputs, heads, capacity, head width)."""
        self._visible = np.zeros((inputs, beams, 0), bool)
        self._bias: Tensor | None = None
        self._taken = 0

    def start_with(self, layers: list[Tensor], real: np.ndarray) -> None:
        """Take over the prompts' keys and values; `real` is (inputs, longest prompt)."""
        self._layers = layers
        self._visible = np.repeat(real[:, None], self._beams, axis=1)

    def begin_step(self, device: torch.device) -> None:
        itself = np.broadcast_to(
            np.eye(self._beams, dtype=bool), (len(self._visible), self._beams, self._beams)
        )
        self._visible = np.concatenate([self._visible, itself], axis=2)
        self._bias = as_bias(np.tile(self._visible, (1, self._streams, 1)), device)
        self._taken += 1

    def attend(self, layer: int, qkv: Tensor, rate: float) -> Tensor:
        qkv = qkv.unflatten(0, (len(self._visible), -1)).permute(2, 0, 3, 1, 4)
        used = self._visible.shape[2]
        entries = self._with_room(layer, qkv, used)[:, :, :, :used]
        entries[:, :, :, used - self._beams :] = qkv[1:, :, :, : self._beams]
        return join([attention(qkv[0], entries[0], entries[1], self._bias)])

    def attend_source(self, layer: int, query: Tensor, project: Projection, rate: float) -> Tensor:
        assert self._source is not None
        query = query[:, 0].unflatten(0, (-1, self._beams)).transpose(1, 2)
        return self._source.attend(layer, query, project)

    def _with_room(self, layer: int, qkv: Tensor, used: int) -> Tensor:
        """Most outputs end long before their limit, so the cache grows by doubling."""
        if layer == len(self._layers):
            self._layers.append(qkv[1:, :, :, :0])
        old = self._layers[layer]
        if old.size(3) < used:
            more = min(max(self._taken, _FIRST_STEPS), self._steps - self._taken) * self._beams
            self._layers[layer] = old.new_empty(*old.shape[:3], used + more, old.size(4))
            self._layers[layer][:, :, :, : old.size(3)] = old
        return self._layers[layer]

    def follow(self, parents: np.ndarray, kept: np.ndarray) -> None:
        """Each beam continues one of its input's beams. Inputs that are not `kept` leave."""
        self._visible = np.take_along_axis(self._visible, parents[:, :, None], axis=1)
        if kept.all():
            return
        self._visible = self._visible[kept]
        used, staying = self._visible.shape[2], np.flatnonzero(kept).tolist()
        for number, entries in enumerate(self._layers):
            for new, old in enumerate(staying):
                if new != old:
                    entries[:, new, :, :used] = entries[:, old, :, :used]
            self._layers[number] = entries[:, : len(staying)]
        if self._source is not None:
            self._source.keep(kept)


class Prefill(WholeSequences):
    """Reads prompts in one pass, and keeps their keys and values for a `Cache`."""

    def __init__(self, tokens: Packed, causal: bool, source: Source | None) -> None:
        super().__init__(tokens, causal, source)
        everyone = np.arange(len(tokens.lengths))
        self.rectangle = Padding(tokens.lengths, [everyone], tokens.ids.device)
        self.layers: list[Tensor] = []

    def attend(self, layer: int, qkv: Tensor, rate: float) -> Tensor:
        self.layers += self.rectangle.pad(qkv[:, 1:].contiguous())
        return super().attend(layer, qkv, rate)
