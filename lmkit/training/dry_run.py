"""Measures a few micro-batches of each phase, and works out the whole run's time and memory."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import median

import numpy as np
import torch

from lmkit.data.examples import Examples
from lmkit.data.sizes import tokens_in
from lmkit.runtime.devices import peak_memory
from lmkit.runtime.signals import StopRequest
from lmkit.training.data_loader import Update
from lmkit.training.trainer import Trainer
from lmkit.training.validation import Validation

_SECONDS_A_PHASE = 20
_ENOUGH_PASSES, _ENOUGH_SECONDS = 5, 0.5
_BYTES_WRITTEN_A_SECOND = 5e8


def time_and_memory(trainer: Trainer) -> tuple[float, int]:
    """It spoils the trainer's model and optimiser, which must not be saved afterwards."""
    trainer.set_up_step()
    trial, done, workload = _Trial(trainer), trainer.state.update, trainer.workload
    seconds = trainer.disk.last / _BYTES_WRITTEN_A_SECOND
    for phase, count in enumerate(workload.updates_after(done)):
        if count:
            seconds += count * trial.seconds_an_update(phase)
    if trainer.validation:
        interval = trainer.settings.saving.validate_interval_updates
        count = workload.saves_after(done, interval) + trainer.starts_tuned
        seconds += count * trial.seconds_a_validation(trainer.validation)
    trainer.saver.rehearse()
    return seconds, max(trial.memory, peak_memory(trainer.workers.placement.device))


@contextmanager
def _saved_for_backward() -> Iterator[dict[int, int]]:
    """Collects the bytes of each tensor that a forward pass keeps."""
    saved: dict[int, int] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            saved[id(tensor)] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield saved


@dataclass
class _Trial:
    trainer: Trainer
    memory: int = 0
    _affordable: int = 0
    """The tokens of a pass that there was time for."""

    def seconds_an_update(self, phase: int) -> float:
        examples, workers = self.trainer.phases[phase], self.trainer.workers
        shard = self.trainer.micro_batches.loader().largest_micro_batches(phase)
        tokens = partial(tokens_in, examples.sizes)

        def seconds_a_token(indices: np.ndarray) -> float:
            return self._mean(self._timed(self._backward, examples, indices) / tokens(indices))

        one = shard[0][:1]
        if not self._affordable:  # The first update compiles kernels and makes Adam's state.
            self._backward(examples, one)
            self.trainer.step.rehearse_step()
        with _saved_for_backward() as saved_by_one:
            rate = seconds_a_token(one)

        rates, spent, more = list[float](), 0.0, 0.0
        for indices in cycle(shard):
            if len(shard) == 1:  # Otherwise a micro-batch meets earlier gradients in memory.
                self.trainer.step.rehearse_step()
            # A large model on a CPU has time for only a part of a micro-batch.
            fitting = examples.sizes[indices].cumsum().searchsorted(_SECONDS_A_PHASE / rate)
            part = indices[: max(fitting, 1)]
            with ExitStack() as first_pass:
                saved = {} if rates else first_pass.enter_context(_saved_for_backward())
                rates.append(rate := seconds_a_token(part))
            if saved and len(part) < len(indices):
                grown = sum(saved.values()) - sum(saved_by_one.values()) * (len(part) > 1)
                a_token = grown / (tokens(part) - tokens(one) * (len(part) > 1))
                more = a_token * (tokens(indices) - tokens(part))
            self._affordable = tokens(part)
            spent += rate * self._mean(tokens(part))
            is_enough = len(rates) >= _ENOUGH_PASSES and spent > _ENOUGH_SECONDS
            if is_enough or spent > _SECONDS_A_PHASE / 2:
                break
        self.memory = max(self.memory, peak_memory(workers.placement.device) + int(more))
        own = self.trainer.workload.tokens_an_update[phase] / workers.world_size
        return median(rates[1:] or rates) * own + self._timed(self.trainer.step.rehearse_step)

    def seconds_a_validation(self, validation: Validation) -> float:
        """Scores are reckoned at one more pass, which is too little for generated texts."""
        seconds, most = [], min(self.trainer.workers.all_gather(self._affordable))

        def measure(examples: Examples) -> dict[str, float]:
            sizes, began = examples.sizes[:], time.perf_counter()
            count = max(int(sizes.cumsum().searchsorted(most)), 1)
            losses = self.trainer.step.losses(examples.select(np.arange(count)), StopRequest())
            seconds.append((time.perf_counter() - began) * sizes.sum() / sizes[:count].sum())
            return losses

        validation.losses(self.trainer.state.phase, measure)
        return float(sum(seconds) + seconds[0] * bool(validation.metrics))

    def _backward(self, examples: Examples, indices: np.ndarray) -> None:
        batch = examples.batch(self.trainer.settings.seed, 1, indices)
        self.trainer.step.accumulate_gradients(
            Update(0, 1, 0, [(0, indices)], [batch]), 0, dropout=True
        )

    def _timed(self, work: Callable[..., None], *arguments: object) -> float:
        began = time.perf_counter()
        work(*arguments)
        self.trainer.workers.placement.synchronize()
        return time.perf_counter() - began

    def _mean(self, value: float) -> float:
        """Over the workers, which have to agree on how many passes they make."""
        return self.trainer.workers.all_reduce([value])[0] / self.trainer.workers.world_size
