"""The engine: it batches inputs, and puts them through a model's queues."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from lmkit.data.batching import BatchSize, by_length
from lmkit.data.examples import Examples
from lmkit.engine.caller import Caller
from lmkit.engine.forward_queue import ForwardJob, ForwardQueue, Read
from lmkit.generation.decoder import Decoder
from lmkit.generation.requests import Hypothesis, Request
from lmkit.generation.running_batch import RunningBatch
from lmkit.generation.scheduler import Capacity, Scheduler
from lmkit.kernels.cpu.layers import NativeLinear
from lmkit.kernels.cpu.matmul import FREE_ROWS
from lmkit.models.model import Model
from lmkit.options import option
from lmkit.runtime.devices import Placement

T = TypeVar("T")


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
class EngineOptions(InferenceBatchOptions):
    """Batches"""

    cache_memory: float | None = option(
        None,
        "Gigabytes for the keys and values of generation. Default: what suits the device.",
        minimum=1e-9,
        maximum=1e6,
    )


@dataclass(frozen=True)
class Engine:
    """Runs a model or an ensemble for a task. Copies with another `caller` share the queues."""

    models: list[Model]
    placement: Placement
    forward_queue: ForwardQueue
    scheduler: Scheduler | None
    """The queue of generation, if the models generate."""
    logits: list[Callable[[Tensor], Tensor]]
    """For each model that generates, its way from hidden states to logits."""
    caller: Caller = field(default_factory=Caller)

    @classmethod
    def of(
        cls,
        models: list[Model],
        placement: Placement,
        logits: list[Callable[[Tensor], Tensor]],
        limits: EngineOptions = EngineOptions(),
    ) -> Self:
        per_pass = BatchSize(limits.batch_size, limits.max_tokens)
        if not (limits.batch_size or limits.max_tokens):
            per_pass = BatchSize(None, placement.traits.tokens_per_pass)
        scheduler = _scheduler(models, logits, placement, limits) if logits else None
        return cls(models, placement, ForwardQueue(models, placement, per_pass), scheduler, logits)

    def outputs(
        self, examples: Examples, read: Read, layers: tuple[int, ...] = ()
    ) -> list[np.ndarray]:
        """What `read` makes of each example's hidden states, averaged over the models."""

        def start(indices: np.ndarray) -> ForwardJob:
            job = ForwardJob(examples, indices, read, layers)
            # A batch at a time, so that a long input holds up a short one for one pass at most.
            self.caller.wait(self.forward_queue, [job])
            return job

        def forward(shard: list[np.ndarray]) -> list[list[np.ndarray]]:
            found, unread = [], list[ForwardJob]()
            for indices in shard:
                unread.append(start(indices))
                # A pass is read once the next has been started, so that a GPU always has work.
                if len(unread) > 1:
                    found.append(unread.pop(0).outputs)
            return found + [job.outputs for job in unread]

        self.caller.admit_examples(examples)
        batches = by_length(examples.sizes, self.forward_queue.limits)
        shards = [[each] for each in batches] if self.caller.shards_work else [batches]
        return _in_order(batches, chain.from_iterable(self.caller.map(forward, shards)))

    def generate(self, requests: list[Request]) -> list[list[Hypothesis]]:
        """Each request's hypotheses, the best first."""

        def search(indices: np.ndarray) -> list[list[Hypothesis]]:
            assert self.scheduler
            self.caller.wait(self.scheduler, [requests[index] for index in indices])
            return [requests[index].outputs for index in indices]

        order, size = longest_first(requests), max(len(requests), 1)
        if self.caller.shards_work and requests:
            size = max(self.placement.traits.max_beams // requests[0].config.width, 1)
        shards = [order[start : start + size] for start in range(0, len(order), size)]
        return _in_order(shards, self.caller.map(search, shards))


def longest_first(requests: list[Request]) -> np.ndarray:
    """In this order, a batch does not end with a long request alone."""
    return np.argsort([-request.size for request in requests], kind="stable")


def _scheduler(
    models: list[Model],
    logits: list[Callable[[Tensor], Tensor]],
    placement: Placement,
    limits: EngineOptions,
) -> Scheduler:
    traits, is_limited = placement.traits, limits.batch_size or limits.max_tokens
    is_narrow = placement.precision == "int8" or placement.is_native_bf16
    dtype = torch.float16 if is_narrow else placement.dtype
    decoders = [Decoder(*x, placement.device, dtype) for x in zip(models, logits, strict=True)]
    size = sum(decoder.cache.bytes_per_entry for decoder in decoders)
    entries = traits.cache_share * placement.memory() / size
    if limits.cache_memory:
        entries = 1e9 * limits.cache_memory / size
    elif not is_limited:
        entries = min(entries, traits.cached_tokens)
    beams = math.inf if is_limited else traits.max_beams
    capacity = Capacity(
        limits.batch_size or math.inf, beams, limits.max_tokens or math.inf, int(entries)
    )
    is_native = any(isinstance(part, NativeLinear) for part in models[0].modules())
    batch = RunningBatch(decoders, placement.device, FREE_ROWS if is_native else 1)
    return Scheduler(batch, placement, capacity)


def _in_order(batches: list[np.ndarray], found: Iterable[list[T]]) -> list[T]:
    results: dict[int, T] = {}
    for indices, outputs in zip(batches, found, strict=True):
        results.update(zip(indices.tolist(), outputs, strict=True))
    return [results[index] for index in range(len(results))]
