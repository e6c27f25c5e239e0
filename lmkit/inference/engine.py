"""Runs one model or an ensemble over many inputs."""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmkit.data.batching import BatchSize, by_length
from lmkit.data.examples import Batch, Example, Examples, Sequence
from lmkit.errors import not_numbers
from lmkit.inference.batch import RunningBatch
from lmkit.inference.decoder import Decoder
from lmkit.inference.packing import logits_of, pack
from lmkit.inference.requests import Hypothesis, Request
from lmkit.inference.scheduler import Capacity, Scheduler
from lmkit.inference.settings import Search
from lmkit.kernels.allocator import is_out_of_memory
from lmkit.kernels.devices import Placement, in_fp32, to_host
from lmkit.kernels.native_linear import FREE_ROWS, NativeLinear
from lmkit.kernels.packed_linear import (
    Fp32Linear,
    rows_to_add,
)
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.progress import log

T = TypeVar("T")

Read = Callable[[Model, Tensor, Batch], Iterable[Tensor]]
"""Makes a tensor for each of a batch's examples from the model's states."""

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


@dataclass(frozen=True)
class CacheOptions:
    """Batches"""

    cache_memory: float | None = option(
        None,
        "Gigabytes for the keys and values of generation. Default: what suits the device.",
        minimum=1e-9,
        maximum=1e6,
    )


class Share(NamedTuple):
    """One caller's part of a pass through the model."""

    examples: Examples
    indices: np.ndarray
    read: Read


@dataclass(frozen=True)
class Engine:
    """Any number of threads may share one. Their searches then run in one batch."""

    models: list[Model]
    placement: Placement
    limits: InferenceBatchOptions = InferenceBatchOptions()
    cache: CacheOptions = CacheOptions()
    spread: Spread = map
    packed_logits: tuple[Callable[[Tensor], Tensor], ...] = ()
    """For each model, its way from states to logits, if that has been made ahead."""
    pads_rows: bool = False
    """The linear layers are in oneDNN's layout."""
    _making: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def for_inference(
        cls,
        models: list[Model],
        placement: Placement,
        limits: InferenceBatchOptions = InferenceBatchOptions(),
        generating: bool = False,
        one_row: bool = False,
        cache: CacheOptions = CacheOptions(),
        lasting: bool = False,
    ) -> Self:
        """Takes over the models, which can then be neither trained nor saved. See `pack`."""
        found = [pack(model, placement, generating, one_row, lasting) for model in models]
        logits = tuple(each for each in found if each)
        pads_rows = any(isinstance(part, Fp32Linear) for part in models[0].modules())
        return cls(models, placement, limits, cache, packed_logits=logits, pads_rows=pads_rows)

    def expect(self, tokens: int) -> None:
        """A task that reads in several calls says how much in all, so a server can refuse first."""

    def outputs(
        self, examples: Examples, read: Read, layers: tuple[int, ...] = ()
    ) -> list[np.ndarray]:
        """What `read` makes of each example's states, averaged over the models."""
        batches = by_length(examples.sizes, self.pass_size)
        shares = [Share(examples, indices, read) for indices in batches]
        return _in_order(batches, self.spread(partial(self.in_halves, layers=layers), shares))

    @property
    def pass_size(self) -> BatchSize:
        return self._given_limits() or BatchSize(None, self.placement.traits.tokens_per_pass)

    def in_halves(self, share: Share, layers: tuple[int, ...]) -> list[np.ndarray]:
        """One pass, or several if it does not fit in memory."""
        try:
            return self.one_pass([share], layers)
        except (RuntimeError, MemoryError) as error:
            if len(share.indices) == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, which holds on to the failed attempt's tensors.
        log.warning("out of memory with %d inputs at once; halving the batch", len(share.indices))
        halves = (share._replace(indices=half) for half in np.array_split(share.indices, 2))
        return [each for half in halves for each in self.in_halves(half, layers)]

    @torch.no_grad()
    def one_pass(self, shares: list[Share], layers: tuple[int, ...]) -> list[np.ndarray]:
        """The outputs for all the shares, end to end."""
        device, sparse = self.placement.device, all(share.examples.sparse for share in shares)
        built = [[x.examples.example(0, 0, index) for index in x.indices.tolist()] for x in shares]
        whole, *others = batches = [Batch.of(each, sparse).to(device) for each in built]
        if others:
            unlabelled = [Example(each.sequences) for part in built for each in part]
            whole = Batch.of(unlabelled, sparse).to(device)
        sizes, each = [len(batch.tokens.ids) for batch in batches], []
        is_filled = self.pads_rows and whole.source is None
        tokens = whole.tokens.with_filler(rows_to_add(sum(sizes)) * is_filled)
        for model in self.models:
            with self.placement.autocast():
                states = model(tokens, whole.source, layers)[: sum(sizes)].float()
            with in_fp32(device):
                readings = zip(shares, states.split(sizes), batches, strict=True)
                each.append(
                    [x for share, own, batch in readings for x in share.read(model, own, batch)]
                )
        sums = (sum(parts[1:], parts[0].float()) for parts in zip(*each, strict=True))
        found = [values / len(each) for values in to_host(list(sums))]
        # Minus infinity is how a task marks padding.
        if not all((values < np.inf).all() for values in found):
            raise not_numbers()
        return found

    def request(self, prompt: Sequence, search: Search, number: int = 0) -> Request:
        return Request(prompt, search, number, min(model.config.positions for model in self.models))

    def generate(
        self,
        prompts: list[Sequence],
        numbers: list[int],
        search: Search,
        on_done: Callable[[int], None] = lambda count: None,
    ) -> list[list[Hypothesis]]:
        """`numbers` are the prompts' places in the whole input, which seed any sampling."""

        def work(indices: np.ndarray) -> list[list[Hypothesis]]:
            requests = [self.request(prompts[index], search, numbers[index]) for index in indices]
            self.scheduler.complete(requests, on_done)
            return [request.outputs for request in requests]

        # The longest come first, so that the batch does not end with one of them alone.
        order = np.argsort([-prompt.size for prompt in prompts], kind="stable")
        one_batch = max(self.placement.traits.open_beams // search.width, 1)
        size = len(order) + 1 if self.spread is map else one_batch
        shares = [order[start : start + size] for start in range(0, len(order), size)]
        return _in_order(shares, self.spread(work, shares))

    @property
    def scheduler(self) -> Scheduler:
        with self._making:
            return self._scheduler

    @cached_property
    def _scheduler(self) -> Scheduler:
        placement, traits, limits = self.placement, self.placement.traits, self.limits
        ways = self.packed_logits or [logits_of(x, placement) for x in self.models]
        dtype = torch.float16 if placement.precision == "int8" else placement.dtype
        decoders = [
            Decoder(*member, placement.device, dtype)
            for member in zip(self.models, ways, strict=True)
        ]
        size = sum(decoder.bytes_per_entry for decoder in decoders)
        is_given = bool(self._given_limits())
        entries = traits.cache_share * placement.memory() / size
        if self.cache.cache_memory:
            entries = 1e9 * self.cache.cache_memory / size
        elif not is_given:
            entries = min(entries, traits.cached_tokens)
        beams = math.inf if is_given else traits.open_beams
        capacity = Capacity(
            limits.batch_size or math.inf, beams, limits.max_tokens or math.inf, int(entries)
        )
        is_native = any(isinstance(part, NativeLinear) for part in self.models[0].modules())
        batch = RunningBatch(decoders, placement.device, FREE_ROWS if is_native else 1)
        return Scheduler(batch, placement, capacity)

    def _given_limits(self) -> BatchSize | None:
        examples, tokens = self.limits.batch_size, self.limits.max_tokens
        return BatchSize(examples, tokens) if examples or tokens else None


def _in_order(batches: list[np.ndarray], found: Iterable[list[T]]) -> list[T]:
    results: dict[int, T] = {}
    for indices, outputs in zip(batches, found, strict=True):
        results.update(zip(indices.tolist(), outputs, strict=True))
    return [results[index] for index in range(len(results))]
