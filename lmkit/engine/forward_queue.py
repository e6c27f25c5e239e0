"""The queue of a model's forward passes. Small batches of several callers share one pass."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from torch import Tensor

from lmkit.data.batching import BatchSize
from lmkit.data.examples import Batch, Example, Examples
from lmkit.data.sizes import tokens_in
from lmkit.errors import not_numbers
from lmkit.generation.queue import Job, Queue
from lmkit.models.model import Model
from lmkit.progress import log
from lmkit.runtime.devices import Placement, in_fp32, to_host_later
from lmkit.runtime.memory import is_out_of_memory

Read = Callable[[Model, Tensor, Batch], Iterable[Tensor]]
"""Makes a tensor for each of a batch's examples from the model's hidden states."""
Results = Callable[[], list[np.ndarray]]
"""Waits for an array for each of a batch's examples."""


class ForwardJob(Job):
    """One caller's batch. It is done once its pass has been queued on the device."""

    def __init__(
        self, examples: Examples, indices: np.ndarray, read: Read, layers: tuple[int, ...]
    ) -> None:
        self.examples = [examples.example(0, 0, index) for index in indices.tolist()]
        self.sparse, self.tokens = examples.sparse, tokens_in(examples.sizes, indices)
        self.read, self.layers = read, layers
        first = self.examples[0].sequences[0]
        self.kind = (layers, first.ranks is None, first.source is None)
        """Only jobs of one kind can share a pass."""
        self.results: list[Results] = []
        """Of its pass, or of several if one did not fit in memory."""

    @cached_property
    def outputs(self) -> list[np.ndarray]:
        """What `read` makes of each example's states. It waits for the device."""
        # A view would keep a whole pass's states alive, or memory that is pinned for a GPU.
        found = [values.copy() for arrived in self.results for values in arrived()]
        # Minus infinity is how a task marks padding.
        if not all((values < np.inf).all() for values in found):
            raise not_numbers()
        return found


class ForwardQueue(Queue):
    """The queue of forward jobs. Each turn makes one pass through the model."""

    def __init__(self, models: list[Model], placement: Placement, limits: BatchSize) -> None:
        super().__init__()
        self._models, self._placement, self.limits = models, placement, limits
        self._waiting: deque[ForwardJob] = deque()

    def submit(self, *jobs: ForwardJob) -> None:
        self._waiting.extend(jobs)

    @property
    def length(self) -> int:
        return sum(len(job.examples) for job in self._waiting.copy())

    def _run_batch(self) -> int:
        jobs = self._next_jobs()
        with self._placement.selected():
            if len(jobs) < 2 or not self._run_together(jobs):
                for job in jobs:
                    self._run_alone(job)
        while self._waiting and self._waiting[0].is_done:
            self._waiting.popleft()
        return sum(len(job.examples) for job in jobs)

    def _next_jobs(self) -> list[ForwardJob]:
        """The oldest job, and each later one that still fits in its pass."""
        jobs: list[ForwardJob] = []
        examples, tokens = self.limits.examples or math.inf, self.limits.tokens or math.inf
        for job in self._waiting.copy():
            fits = len(job.examples) <= examples and job.tokens <= tokens
            if not job.is_done and (not jobs or (fits and job.kind == jobs[0].kind)):
                jobs.append(job)
                examples, tokens = examples - len(job.examples), tokens - job.tokens
        return jobs

    def _run_together(self, jobs: list[ForwardJob]) -> bool:
        try:
            found = self._forward(jobs, [job.examples for job in jobs])
        except Exception:  # Each then runs alone, so that only the one at fault fails.
            return False
        for job, results in zip(jobs, found, strict=True):
            job.results, job.is_done = [results], True
        return True

    def _run_alone(self, job: ForwardJob) -> None:
        try:
            job.results, job.is_done = self._forward_or_split(job, job.examples), True
        except Exception as error:
            job.fail(error)

    def _forward_or_split(self, job: ForwardJob, examples: list[Example]) -> list[Results]:
        """One pass, or several if it does not fit in memory."""
        try:
            return self._forward([job], [examples])
        except (RuntimeError, MemoryError) as error:
            if len(examples) == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, which holds on to the failed attempt's tensors.
        log.warning("out of memory with %d inputs at once; halving the batch", len(examples))
        half = (len(examples) + 1) // 2
        parts = (examples[:half], examples[half:])
        return [each for part in parts for each in self._forward_or_split(job, part)]

    def _forward(self, jobs: list[ForwardJob], parts: list[list[Example]]) -> list[Results]:
        """Starts a pass over these examples of each job. Results are averaged over the models."""
        device, sparse = self._placement.device, all(job.sparse for job in jobs)
        whole, *others = batches = [Batch.of(part, sparse).to(device) for part in parts]
        if others:
            unlabelled = [Example(each.sequences) for part in parts for each in part]
            whole = Batch.of(unlabelled, sparse).to(device)
        sizes, by_model = [len(batch.tokens.ids) for batch in batches], []
        for model in self._models:
            with self._placement.autocast():
                states = model(whole.tokens, whole.source, jobs[0].layers).float()
            with in_fp32(device):
                each = zip(jobs, states.split(sizes), batches, strict=True)
                by_model.append([list(job.read(model, own, batch)) for job, own, batch in each])
        by_job = zip(*by_model, strict=True)
        return [to_host_later(list(map(_mean, *each))) for each in by_job]


def _mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first.float()) / (1 + len(others)) if others else first.float()
