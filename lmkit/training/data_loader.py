"""The data loader: a run's updates from any point on, with this worker's batches built."""

import math
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lmkit.data.batching import Epoch
from lmkit.data.examples import Batch, Examples
from lmkit.data.sizes import tokens_in
from lmkit.runtime.distributed import Workers
from lmkit.runtime.prefetch import prefetch
from lmkit.training.options import Settings
from lmkit.training.state import State

PADDING = -1
"""Numbers a micro-batch that only keeps a worker in step with the others."""
_EXAMPLES_LOOKED_AT = 8192


@dataclass(frozen=True)
class Update:
    """One worker's part of an optimiser update."""

    phase: int
    epoch: int
    position: int
    """Examples of the epoch that have been used after it."""
    shard: list[tuple[int, np.ndarray]]
    """This worker's micro-batches: each one's number within the update, and its examples."""
    batches: list[Batch] = field(default_factory=list)


def shard_of(batches: list[np.ndarray], workers: Workers) -> list[tuple[int, np.ndarray]]:
    """This worker's micro-batches. All get equally many, as they exchange gradients."""
    rounds = math.ceil(len(batches) / workers.world_size)
    numbers = range(workers.rank, rounds * workers.world_size, workers.world_size)
    return [(n, batches[n]) if n < len(batches) else (PADDING, batches[-1][:1]) for n in numbers]


class DataLoader:
    def __init__(
        self, phases: list[Examples], ends: tuple[float, ...], settings: Settings, workers: Workers
    ) -> None:
        self._phases, self._settings, self._workers = phases, settings, workers
        self._ends = settings.updates_at(ends)

    def _plan(self, state: State) -> Iterator[Update]:
        phase, epoch, position = state.phase, state.epoch, state.position
        order = None
        for done in range(state.update, self._settings.updates):
            due = next(number for number, end in enumerate(self._ends) if done < end)
            # A new phase has other examples, so it starts a new epoch.
            if due != phase or position >= len(self._phases[phase]):
                phase, epoch, position, order = due, epoch + (position > 0), 0, None
            sizes = self._phases[phase].sizes
            order = order or Epoch(sizes, self._settings.batch, self._settings.seed, epoch)
            batches = order.update_at(position, self._workers.world_size)
            position += sum(map(len, batches))
            yield Update(phase, epoch, position, shard_of(batches, self._workers))

    def _built(self, update: Update) -> Update:
        examples, seed = self._phases[update.phase], self._settings.seed
        batches = [examples.batch(seed, update.epoch, indices) for _, indices in update.shard]
        return replace(update, batches=batches)

    def largest_micro_batches(self, phase: int) -> list[np.ndarray]:
        """This worker's share, largest first, of the early update with the largest micro-batch."""
        sizes, position, updates = self._phases[phase].sizes, 0, list[list[np.ndarray]]()
        order = Epoch(sizes, self._settings.batch, self._settings.seed, 1)
        while position < min(len(sizes), _EXAMPLES_LOOKED_AT):
            updates.append(order.update_at(position, self._workers.world_size))
            position += sum(map(len, updates[-1]))
        tokens = partial(tokens_in, sizes)
        heaviest = max(updates, key=lambda update: max(map(tokens, update)))
        batches = sorted(heaviest, key=tokens, reverse=True)
        return [indices for _, indices in shard_of(batches, self._workers)]

    def updates(self, state: State) -> Generator[Update, None, None]:
        """Close it when training ends, in whatever way."""
        plan, loaders = self._plan(replace(state)), self._settings.scale.num_workers
        if loaders is None:
            loaders = self._workers.placement.traits.loader_processes if hasattr(os, "fork") else 0
        yield from prefetch(self._built, plan, loaders)
