"""Incremental decoding: a model with its KV cache."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Sequence, pack, pack_sources
from lmkit.generation.kv_cache import DecodeAttention, KvCache, PrefillAttention, QueryRows
from lmkit.kernels.cached_attention import write_cache
from lmkit.models.model import Model
from lmkit.nn.attention import EncodedSource
from lmkit.nn.packed import PackedTokens
from lmkit.runtime.devices import to_device


class Decoder:
    """One model of an ensemble. It reads prompts in a prefill, and then a token at each step."""

    def __init__(
        self,
        model: Model,
        logits: Callable[[Tensor], Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is the cache's."""
        self.model, self._logits, self._device = model, logits, device
        self.cache = KvCache(model.stack, device, dtype)

    def prefill(
        self, prompts: list[Sequence], source_entries: np.ndarray, entries: np.ndarray, causal: bool
    ) -> None:
        """Fills these entries from the prompts' sources, and from their own tokens."""
        if (source := pack_sources(prompts)) is not None:
            source = source.to(self._device)
            states, places = self.model.encode(source), to_device(source_entries, self._device)
            for cache, block in zip(self.cache.layers, self.model.stack.layers(), strict=True):
                write_cache(cache, places, *block.source_attention.project(states))
        if not len(entries):
            return
        tokens = pack(prompts).to(self._device)
        encoded = (
            EncodedSource(states, source.whole_lengths, tokens.lengths)
            if source is not None
            else None
        )
        plan = PrefillAttention(
            tokens, causal, encoded, self.cache.layers, to_device(entries, self._device)
        )
        # No last state is read, so the last block finishes only one.
        self.model.run(replace(tokens, wanted=tokens.ids.new_zeros(1)), plan)

    def step(
        self, tokens: PackedTokens, row_groups: list[QueryRows], wanted: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The logits for the rows that are `wanted`."""
        states = wanted(self.model.run(tokens, DecodeAttention(self.cache.layers, row_groups)))
        return self._logits(states)
