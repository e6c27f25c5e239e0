"""Runs a model one token at a time for a batch of prompts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lmkit.data.batching import BatchSize, batches_of
from lmkit.data.examples import Sequence, pack
from lmkit.inference.cache import Cache, Prefill, SourceCache
from lmkit.inference.settings import Search
from lmkit.kernels.devices import to_device, traits_of
from lmkit.models.model import Model
from lmkit.nn.attention import EncodedSource
from lmkit.nn.packed import Packed


class Decoder:
    """The search feeds it each prompt's last token; it has read the others beforehand."""

    def __init__(
        self,
        model: Model,
        logits: Callable[[Tensor], Tensor],
        prompts: list[Sequence],
        search: Search,
        steps: int,
    ) -> None:
        self._model, self._logits, self._query = model, logits, search.query_token
        self._device = model.embedding.weight.device
        self._positions = np.array([len(prompt.ids) - 1 for prompt in prompts])
        sources = [prompt.source for prompt in prompts if prompt.source is not None]
        encoded = self._encode(sources) if sources else None
        self._cache = Cache(len(prompts), search.width, steps, encoded and SourceCache(*encoded))
        if self._positions.any():
            self._read(prompts, encoded)

    def _encode(self, sources: list[np.ndarray]) -> tuple[Tensor, np.ndarray]:
        lengths = np.array([len(source) for source in sources])
        limits = BatchSize(None, traits_of(self._device).tokens_per_pass)
        parts = batches_of(lengths, np.arange(len(sources)), limits)
        packed = (Packed.of([sources[i] for i in part]).to(self._device) for part in parts)
        return torch.cat([self._model.encode(each) for each in packed]), lengths

    def _read(self, prompts: list[Sequence], encoded: tuple[Tensor, np.ndarray] | None) -> None:
        # A sequence cannot be empty, so a prompt of one token is read and then not looked at.
        heads = [
            replace(prompt, ids=prompt.ids[: max(len(prompt.ids) - 1, 1)]) for prompt in prompts
        ]
        tokens = pack(heads).to(self._device)
        plan = Prefill(
            tokens, self._query is None, encoded and EncodedSource(*encoded, tokens.lengths)
        )
        self._model.run(tokens, plan)
        self._cache.start_with(plan.layers, plan.rectangle.real[0] & (self._positions > 0)[:, None])

    def step(self, last: np.ndarray) -> Tensor:
        """(inputs, beams) of tokens to (inputs, beams, vocabulary) of log-probabilities."""
        rows = np.stack([last, np.broadcast_to(self._positions[:, None], last.shape)])
        if self._query is not None:
            rows = np.concatenate([rows, [np.full_like(last, self._query), rows[1] + 1]], axis=2)
        ids, positions = to_device(rows.reshape(2, -1), self._device)
        tokens = Packed(ids, positions, torch.zeros_like(ids), np.ones(len(ids), int))
        self._cache.begin_step(rows[1], self._device)
        states = self._model.run(tokens, self._cache).unflatten(0, (len(last), -1))
        logits = self._logits(states[:, -last.shape[1] :].flatten(0, 1))
        self._positions = self._positions + 1
        return logits.log_softmax(1, dtype=torch.float32).unflatten(0, last.shape)

    def follow(self, parents: np.ndarray, kept: np.ndarray) -> None:
        self._cache.follow(parents, kept)
        self._positions = self._positions[kept]


class Ensemble:
    """Decoders whose probabilities are averaged."""

    def __init__(self, members: list[Decoder]) -> None:
        self._members = members

    def step(self, last: np.ndarray) -> Tensor:
        log_probs = [member.step(last) for member in self._members]
        if len(log_probs) == 1:
            return log_probs[0]
        return torch.stack(log_probs).logsumexp(0) - np.log(len(log_probs))

    def follow(self, parents: np.ndarray, kept: np.ndarray) -> None:
        for member in self._members:
            member.follow(parents, kept)
