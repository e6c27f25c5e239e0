"""Runs one model or an ensemble over many inputs, in batches of similar length."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmkit.data.batching import BatchSize, by_length
from lmkit.data.examples import Batch, Examples, Sequence
from lmkit.errors import LmkitError
from lmkit.inference.decoder import Decoder, Ensemble, one_pass
from lmkit.inference.search import Hypothesis, run_search
from lmkit.inference.settings import Search
from lmkit.kernels.devices import Placement, detach_from_files, traits_of
from lmkit.kernels.packed_linear import int8_kernel, pack_linear_layers, packed_linear
from lmkit.models.model import Model
from lmkit.options import option

T = TypeVar("T")

Spread = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
"""`map`, or a stand-in that shares the items among workers and gives each all the results."""


@dataclass(frozen=True)
class InferenceBatchOptions:
    """Batches"""

    batch_size: int | None = option(
        None,
        "Most inputs at once. Default: what suits the device.",
        aliases=("--max-sentences",),
        minimum=1,
    )
    max_tokens: int | None = option(None, "Most input tokens at once.", minimum=1)


class Engine:
    def __init__(
        self,
        models: list[Model],
        placement: Placement,
        limits: InferenceBatchOptions = InferenceBatchOptions(),
        spread: Spread = map,
    ) -> None:
        self.models, self.placement = models, placement
        self._limits, self._spread = limits, spread
        self._int8, self._optimised, self._packed = placement.precision == "int8", False, False
        self._logits: list[Callable[[Tensor], Tensor]] = [model.logits for model in models]

    def optimise(self) -> None:
        """Rework the models for inference alone. They can then be neither trained nor saved."""
        if self._int8 and not int8_kernel():
            raise LmkitError("this build of torch has no kernel for --precision int8; use fp32")
        for model in self.models:
            model.eval().requires_grad_(False).to(self.placement.device, self.placement.dtype)
        self._optimised = True

    def _prepare(self, generating: bool, one_row: bool = False) -> None:
        """Packed weights are faster for any number of rows but one, so packing waits for more."""
        if not self._optimised:
            return
        packs = self._int8 or not one_row
        for number, model in enumerate(self.models):
            if packs and not self._packed:
                pack_linear_layers(model, self._int8)
            detach_from_files(model)
            if packs and generating and self._logits[number] == model.logits:
                head = model.vocabulary_head
                if table := packed_linear(model.embedding.weight, head.bias, self._int8):
                    self._logits[number] = torch.nn.Sequential(head.transform, table)
        self._packed |= packs

    def _in_order(
        self, work: Callable[[np.ndarray], list[T]], batches: list[np.ndarray]
    ) -> list[T]:
        results: dict[int, T] = {}
        with torch.no_grad(), self.placement.autocast(not self._optimised):
            for indices, outputs in zip(batches, self._spread(work, batches), strict=True):
                results.update(zip(indices.tolist(), outputs, strict=True))
        return [results[index] for index in range(len(results))]

    def outputs(
        self,
        examples: Examples,
        read: Callable[[Model, Tensor, Batch], Iterable[Tensor]],
        layers: tuple[int, ...] = (),
    ) -> list[np.ndarray]:
        """What `read` makes of each example's states, averaged over the models."""

        def work(indices: np.ndarray) -> list[np.ndarray]:
            batch = examples.batch(0, 0, indices).to(self.placement.device)
            each = [
                read(model, model(batch.tokens, batch.source, layers), batch)
                for model in self.models
            ]
            return [
                torch.stack(parts).float().mean(0).cpu().numpy()
                for parts in zip(*each, strict=True)
            ]

        self._prepare(generating=False)
        limits = self._given_limits() or one_pass(self.placement.device)
        return self._in_order(work, by_length(examples.sizes, limits))

    def generate(
        self,
        prompts: list[Sequence],
        numbers: list[int],
        search: Search,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> list[list[Hypothesis]]:
        """`numbers` are the prompts' places in the whole input, which seed any sampling."""
        positions = min(model.config.positions for model in self.models)
        room = np.array(
            [positions - len(prompt.ids) + (search.query_token is None) for prompt in prompts], int
        )
        sizes = np.array([prompt.size for prompt in prompts], int)
        longest = (search.max_len_a * sizes).astype(int) + (search.max_len or positions)
        limits = np.minimum(room, longest + search.force_end)

        def work(indices: np.ndarray) -> list[list[Hypothesis]]:
            chosen, steps = [prompts[index] for index in indices], int(limits[indices].max())
            decoder = Ensemble(
                [
                    Decoder(model, logits, chosen, search, steps)
                    for model, logits in zip(self.models, self._logits, strict=True)
                ]
            )
            ids = [prompt.ids[prompt.read :] for prompt in chosen]
            seeds = [numbers[index] for index in indices]
            outputs = run_search(decoder, ids, limits[indices], seeds, search)
            on_batch(len(indices))
            return outputs

        if given := self._given_limits():
            batches = by_length(sizes, given)
        else:
            entries = sizes + search.width * int(limits.max(initial=0))
            beams = traits_of(self.placement.device).open_beams
            fitting = BatchSize(max(beams // search.width, 1), self._cache_entries())
            batches = by_length(entries, fitting)
        self._prepare(generating=True, one_row=search.width == 1 and len(batches) == len(prompts))
        return self._in_order(work, batches)

    def _given_limits(self) -> BatchSize | None:
        examples, tokens = self._limits.batch_size, self._limits.max_tokens
        return BatchSize(examples, tokens) if examples or tokens else None

    def _cache_entries(self) -> int:
        """How many tokens' keys and values fit in the memory set aside for them."""
        numbers = sum(2 * model.stack.depth * model.config.width for model in self.models)
        share = traits_of(self.placement.device).cache_share
        return int(share * self.placement.memory() / (numbers * self.placement.dtype.itemsize))
