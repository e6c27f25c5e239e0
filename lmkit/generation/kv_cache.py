"""The KV cache of running requests, and the attention plans that fill and read it.

An entry holds one token's keys and values, of a source or of an output, and never moves. A beam is
a list of entry numbers, so nothing is copied when beams branch or a request leaves.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.cached_attention import BLANK, attend, write_cache
from lmkit.nn.attention import (
    AttentionRule,
    Bias,
    EncodedSource,
    PackedAttention,
    Projection,
    Qkv,
    added_at,
)
from lmkit.nn.packed import PackedTokens
from lmkit.nn.positions import DistanceBias
from lmkit.nn.stack import Stack

SCRATCH = BLANK + 1
"""The entry that a step's spare rows write to."""
RESERVED = SCRATCH + 1
_FREE, _NOBODY = 0, -1


class KvCache:
    """One model's keys and values: for each layer, a tensor of (entries, 2, heads, head width)."""

    def __init__(self, stack: Stack, device: torch.device, dtype: torch.dtype) -> None:
        self.layers = [
            torch.zeros(RESERVED, 2, x.heads, x.head_width, dtype=dtype, device=device)
            for x in (block.attention for block in stack.layers())
        ]
        self.bytes_per_entry = sum(layer[BLANK].nbytes for layer in self.layers)

    def grow(self, size: int, highest: int) -> None:
        """Makes room for so many entries. None above the `highest` is in use."""
        for number, layer in enumerate(self.layers):
            larger = layer.new_empty(RESERVED + size, *layer.shape[1:])
            larger[: highest + 1] = layer[: highest + 1]
            self.layers[number] = larger


class CacheAllocator:
    """Hands the cache's entries out to requests. The members of an ensemble number theirs alike."""

    def __init__(self) -> None:
        self._owners = np.full(RESERVED, _NOBODY)
        self.used = 0

    @property
    def size(self) -> int:
        return len(self._owners) - RESERVED

    def grow(self, size: int) -> None:
        self._owners = np.pad(self._owners, (0, size - self.size), constant_values=_FREE)

    def take(self, owners: np.ndarray) -> np.ndarray:
        """An entry for each. The lowest go first, so that memory is touched only when needed."""
        entries = np.flatnonzero(self._owners[: RESERVED + self.used + owners.size] == _FREE)[
            : owners.size
        ]
        self._owners[entries] = owners.ravel()
        self.used += owners.size
        return entries.reshape(owners.shape)

    def give_back(self, entries: np.ndarray) -> None:
        self._owners[entries] = _FREE
        self.used -= entries.size

    def release(self, owners: list[int]) -> None:
        self.give_back(np.flatnonzero(np.isin(self._owners, owners)))

    def highest(self) -> int:
        return int(np.flatnonzero(self._owners)[-1])


class PrefillAttention(PackedAttention):
    """The attention plan for prompts. It writes each token's keys and values to the cache."""

    def __init__(
        self,
        tokens: PackedTokens,
        causal: bool,
        source: EncodedSource | None,
        cache: list[Tensor],
        entries: Tensor,
    ) -> None:
        super().__init__(tokens, causal, source)
        self._cache, self._entries = cache, entries

    def attend(self, layer: int, qkv: Qkv, rule: AttentionRule, bias: Bias | None = None) -> Tensor:
        write_cache(self._cache[layer], self._entries, *qkv[1:])
        return super().attend(layer, qkv, rule, bias)


class QueryRows(NamedTuple):
    """Some of a step's rows, by request and then by beam, with the entries that they see."""

    entries: Tensor
    """(rows, length)"""
    sources: Tensor
    """(requests, length)"""
    fresh: Tensor | None
    """The last of each row's entries. None for the queries of two-stream attention."""


class DecodeAttention:
    """The attention plan for one step, in which each row attends to the cache."""

    def __init__(self, cache: list[Tensor], row_groups: list[QueryRows]) -> None:
        self._cache, self._row_groups = cache, row_groups
        self._sizes = [len(query_rows.entries) for query_rows in row_groups]
        self._biases: dict[tuple[int, int | None, Bias | None], Tensor] = {}

    def attend(self, layer: int, qkv: Qkv, rule: AttentionRule, bias: Bias | None = None) -> Tensor:
        cache, parts = self._cache[layer], []
        for query_rows, q, k, v in zip(self._row_groups, *map(self._split, qkv), strict=True):
            if query_rows.fresh is not None:
                write_cache(cache, query_rows.fresh, k, v)
            added = None
            if bias or rule.window is not None:
                added = self._added(query_rows, q, cache, rule.window, bias)
            parts.append(attend(q, cache, query_rows.entries, rule.scale, added))
        return _joined(parts)

    def cross_attend(
        self, layer: int, query: Tensor, project: Projection, rule: AttentionRule
    ) -> Tensor:
        row_groups = zip(self._row_groups, self._split(query), strict=True)
        return _joined(
            [attend(q, self._cache[layer], x.sources, rule.scale) for x, q in row_groups]
        )

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self._sizes) if len(self._sizes) > 1 else (x,)

    def _added(
        self,
        query_rows: QueryRows,
        query: Tensor,
        cache: Tensor,
        window: int | None,
        bias: Bias | None,
    ) -> Tensor:
        """(rows or 1, heads or 1, length)"""
        if (key := (id(query_rows), window, bias)) in self._biases:
            return self._biases[key]
        ahead = query_rows.fresh is None
        distances = torch.arange(
            1 - query_rows.entries.size(1) - ahead, 1 - ahead, device=query.device
        )
        distances = distances.view(1, 1, 1, -1)
        added = added_at(distances, window, bias)
        if bias and not isinstance(bias, DistanceBias):
            keys = cache[:, 0][query_rows.entries].transpose(1, 2).to(query.dtype)
            return (added + bias(query[:, :, None], keys, distances))[:, :, 0]
        return self._biases.setdefault(key, added[:, :, 0].contiguous())


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
