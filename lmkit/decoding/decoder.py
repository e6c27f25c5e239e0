"""Runs a model one token at a time for a batch of prompts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Sequence, pack, pack_sources
from lmkit.decoding.cache import Cache, Prefill, SourceCache
from lmkit.models.model import Model
from lmkit.nn.packed import Packed, send


class Decoder:
    """The search feeds it each prompt's last token; it has read the others beforehand."""

    def __init__(
        self,
        model: Model,
        logits: Callable[[Tensor], Tensor],
        prompts: list[Sequence],
        beams: int,
        steps: int,
    ) -> None:
        self._model, self._logits, self._beams = model, logits, beams
        self._device = model.embedding.weight.device
        self._positions = np.array([len(prompt.ids) - 1 for prompt in prompts])
        encoded = None
        if (source := pack_sources(prompts)) is not None:
            encoded = SourceCache(model.encode(source.to(self._device)), source.lengths)
        self._cache = Cache(len(prompts), beams, steps, encoded)
        if self._positions.any():
            self._read(prompts)

    def _read(self, prompts: list[Sequence]) -> None:
        # A sequence cannot be empty, so a prompt of one token is read and then not looked at.
        heads = [replace(prompt, ids=prompt.ids[: max(len(prompt.ids) - 1, 1)]) for prompt in prompts]
        tokens = pack(heads).to(self._device)
        plan = Prefill(tokens, self._model.config.causal)
        self._model.run(tokens, plan)
        self._cache.start_with(plan.layers, plan.rectangle.real[0] & (self._positions > 0)[:, None])

    def step(self, last: np.ndarray) -> Tensor:
        """(inputs, beams) of tokens to (inputs, beams, vocabulary) of log-probabilities."""
        ids, positions = send(np.stack([last.ravel(), self._positions.repeat(self._beams)]), self._device)
        tokens = Packed(ids, positions, torch.zeros_like(ids), np.ones(last.size, int))
        self._cache.begin_step(self._device)
        logits = self._logits(self._model.run(tokens, self._cache))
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
