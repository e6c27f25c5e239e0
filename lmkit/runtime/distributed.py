"""The processes that torchrun started. Without torchrun there is just one."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.runtime.devices import Placement

T = TypeVar("T")

# The others wait while the first worker prepares data or writes a checkpoint.
_PATIENCE = timedelta(hours=2)
_LOST_CONTACT = ("gloo", "Connection closed by peer", "Connection reset by peer", "ncclRemoteError")


@dataclass(frozen=True)
class Workers:
    """The process group, as one of its workers sees it."""

    placement: Placement
    rank: int = 0
    world_size: int = 1
    cpu_group: dist.ProcessGroup | None = None
    """Counts and results travel through it, so that sharing them never waits for a device."""

    @property
    def is_rank_0(self) -> bool:
        return self.rank == 0

    def for_another_thread(self) -> "Workers":
        """Its exchanges cannot be mistaken for this one's. All workers must ask together."""
        return (
            replace(self, cpu_group=dist.new_group(None, _PATIENCE, "gloo"))
            if self.world_size > 1
            else self
        )

    def all_reduce(self, values: list[float]) -> list[float]:
        """Each value, summed over the workers."""
        if self.world_size == 1:
            return values
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64), group=self.cpu_group)
        return tensor.tolist()

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def map_stream(self, work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[tuple[Any, T]]:
        """Each item of a stream that all workers read, with the result that one of them found."""
        rest = iter(items)
        while turn := list(islice(rest, self.world_size)):
            own = partial(work, turn[self.rank]) if self.rank < len(turn) else None
            yield from zip(turn, self._of_each(own), strict=False)

    def interleave(self, results: Iterator[T]) -> Iterator[T]:
        """All workers' streams as one, with an item of each in turn."""
        while turn := [x for x in self._of_each(partial(next, results, None)) if x is not None]:
            yield from turn

    def _of_each(self, work: Callable[[], Any] | None) -> list[Any]:
        """All workers get all the results, or the first error."""
        result = None
        try:
            result = work() if work else None
        except LmkitError as error:
            result = error
        for each in (results := self.all_gather(result)):
            if isinstance(each, LmkitError):
                raise each
        return results

    def on_rank_0(self, work: Callable[[], T]) -> T:
        """Only the first worker does it. All get its result, or its error."""
        return self._of_each(work if self.is_rank_0 else None)[0]


@contextmanager
def join_workers(placement: Placement, wanted: bool = True) -> Iterator[Workers]:
    if not wanted or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Workers(placement)
        return
    # A script that trains several times in a row makes the group itself, once.
    if ours := not dist.is_initialized():
        dist.init_process_group(placement.traits.backend, timeout=_PATIENCE)
    cpu_group = None if dist.get_backend() == "gloo" else dist.new_group(None, _PATIENCE, "gloo")
    workers = Workers(placement, dist.get_rank(), dist.get_world_size(), cpu_group)
    level = log.level
    if not workers.is_rank_0:
        log.setLevel(logging.ERROR)
    try:
        yield workers
        # gloo's threads abort the process if they are still freeing tensors when Python exits.
        dist.barrier(cpu_group)
    except RuntimeError as error:
        if isinstance(error, dist.DistNetworkError) or any(x in str(error) for x in _LOST_CONTACT):
            raise LmkitError(
                "lost contact with another worker; "
                "the same command resumes from the last checkpoint"
            ) from error
        raise
    finally:
        log.setLevel(level)
    # Only after success: with a worker gone, an orderly end would wait for it.
    if ours:
        dist.destroy_process_group()
