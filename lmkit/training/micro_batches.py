"""Makes micro-batches smaller until they fit in memory. The updates stay the same."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TypeVar

from lmkit.data.examples import Examples
from lmkit.data.sizes import tokens_in
from lmkit.progress import log
from lmkit.runtime.distributed import Workers
from lmkit.runtime.memory import is_out_of_memory
from lmkit.training.data_loader import DataLoader, Update
from lmkit.training.memory import splits_freely
from lmkit.training.state import State
from lmkit.training.train_step import TrainStep

T = TypeVar("T")


@dataclass
class MicroBatches:
    """The size that holds is in the step's `settings`."""

    step: TrainStep
    phases: list[Examples]
    ends: tuple[float, ...]
    workers: Workers

    def loader(self) -> DataLoader:
        return DataLoader(self.phases, self.ends, self.step.settings, self.workers)

    def try_each_phase(self) -> None:
        """Workers cannot recover together from a lack of memory in an update, so they try first.

        A host's memory cannot be tried, as the system may kill the process that asks for too much.
        """
        is_host = self.workers.placement.traits.uses_host_memory
        if is_host or self.step.sharded or not splits_freely(self.step.settings):
            return
        for phase in range(len(self.phases)):
            while too_large := [x for x in self.workers.all_gather(self._too_many(phase)) if x]:
                self._halve(min(too_large))

    def _too_many(self, phase: int) -> int:
        """The tokens of a micro-batch that does not fit and could be smaller, or else 0."""
        examples, (indices, *_) = self.phases[phase], self.loader().largest_micro_batches(phase)
        is_least = len(indices) < 2 or not self._can_halve()
        if is_least or self.step.fits(examples.batch(self.step.settings.seed, 1, indices)):
            return 0
        return tokens_in(examples.sizes, indices)

    def updates(self, state: State, make: Callable[[Update], T]) -> Generator[T, None, None]:
        """`make`s an update for each item. A lone worker that lacks memory makes it again."""
        while True:
            may_repeat = self.workers.world_size == 1 and self._can_halve()
            with closing(self.loader().updates(state)) as updates:
                while True:
                    update, done = next(updates), state.update
                    divisible = [indices for _, indices in update.shard if len(indices) > 1]
                    try:
                        result = make(update)
                    except (RuntimeError, MemoryError) as error:
                        is_untouched = state.update == done
                        if may_repeat and divisible and is_untouched and is_out_of_memory(error):
                            break
                        raise
                    yield result
            self.step.optimizer.step(0.0, skip=True)  # It only clears the gradients.
            self._halve(max(tokens_in(self.phases[update.phase].sizes, x) for x in divisible))

    def _can_halve(self) -> bool:
        settings = self.step.settings
        return splits_freely(settings) and settings.batch.micro_batch_tokens != 1

    def _halve(self, too_many_tokens: int) -> None:
        settings = self.step.settings
        tokens = max(min(too_many_tokens, settings.batch.micro_batch_tokens or 0) // 2, 1)
        log.warning(f"out of memory; the same updates now have micro-batches of {tokens:,} tokens")
        self.step.settings = replace(
            settings, batch=replace(settings.batch, micro_batch_tokens=tokens)
        )
