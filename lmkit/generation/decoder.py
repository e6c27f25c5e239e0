"""One model of an ensemble with its cache. It reads prompts at once, and then a token at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Sequence, pack, pack_sources
from lmkit.generation.kv_cache import RESERVED, DecodeAttention, PrefillAttention, QueryRows
from lmkit.kernels.cached_attention import BLANK, write_cache
from lmkit.models.model import Model
from lmkit.nn.attention import EncodedSource
from lmkit.nn.packed import PackedTokens
from lmkit.runtime.devices import to_device


class Decoder:
    def __init__(
        self,
        model: Model,
        logits: Callable[[Tensor], Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is the cache's."""
        self.model, self._logits, self._device = model, logits, device
        self._cache = [
            torch.zeros(RESERVED, 2, x.heads, x.head_width, dtype=dtype, device=device)
            for x in (block.attention for block in model.stack.layers())
        ]
        self.bytes_per_entry = sum(layer[BLANK].numel() * dtype.itemsize for layer in self._cache)

    def grow(self, size: int, highest: int) -> None:
        """Makes room for so many entries. None above the `highest` is in use."""
        for number, layer in enumerate(self._cache):
            larger = layer.new_empty(RESERVED + size, *layer.shape[1:])
            larger[: highest + 1] = layer[: highest + 1]
            self._cache[number] = larger

    def read(
        self, prompts: list[Sequence], source_entries: np.ndarray, entries: np.ndarray, causal: bool
    ) -> None:
        """Fills these entries from the prompts' sources, and from their own tokens."""
        if (source := pack_sources(prompts)) is not None:
            source = source.to(self._device)
            states, places = self.model.encode(source), to_device(source_entries, self._device)
            for cache, block in zip(self._cache, self.model.stack.layers(), strict=True):
                write_cache(cache, places, *block.source_attention.project(states))
        if not len(entries):
            return
        tokens = pack(prompts).to(self._device)
        encoded = (
            EncodedSource(states, source.lengths, tokens.lengths) if source is not None else None
        )
        plan = PrefillAttention(
            tokens, causal, encoded, self._cache, to_device(entries, self._device)
        )
        # No last state is read, so the last block finishes only one.
        self.model.run(replace(tokens, wanted=tokens.ids.new_zeros(1)), plan)

    def step(
        self, tokens: PackedTokens, row_groups: list[QueryRows], wanted: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The logits for the rows that are `wanted`."""
        states = wanted(self.model.run(tokens, DecodeAttention(self._cache, row_groups)))
        return self._logits(states)
