"""Writes checkpoints while training goes on.

torch's `async_save` writes its own sharded layout, and a checkpoint has to be a model folder.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

from torch import Tensor

from lmkit.io.files import replacing
from lmkit.io.ownership import CHECKPOINT_FILES
from lmkit.models.bundle import Bundle
from lmkit.runtime.devices import host_memory
from lmkit.runtime.distributed import Workers
from lmkit.training.optimizer import Optimizer
from lmkit.training.options import SavingOptions
from lmkit.training.parallel import unsharded
from lmkit.training.run_folder import SHARDS, RunFolder
from lmkit.training.shards import write_shards
from lmkit.training.state import Best, State

_SHARE_FOR_COPIES = 0.02


class CheckpointSaver:
    """Saves in a thread, so training waits only for copies. Every worker makes the same calls."""

    def __init__(
        self,
        folder: RunFolder,
        bundle: Bundle,
        optimizer: Optimizer,
        workers: Workers,
        sharded: bool,
    ) -> None:
        self._folder, self._bundle, self._optimizer = folder, bundle, optimizer
        self._workers, self._sharded = workers, sharded
        self._writers = workers.for_another_thread()
        self._thread = ThreadPoolExecutor(1, initializer=workers.placement.select_in_thread)
        self._writes = list[Future[None]]()
        self._update, self._weights = -1, dict[str, Tensor]()
        size = sum(weight.nbytes for weight in bundle.model.parameters())
        # On a CPU, a copy of a large model and its moments would set the run's peak of memory, to
        # spare it less time than one update takes.
        is_tight = (
            workers.placement.traits.uses_host_memory
            and 3 * size > _SHARE_FOR_COPIES * host_memory()
        )
        self._copies = not any(workers.all_gather(is_tight))

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However training ends, the writes that have begun are completed."""
        with self._thread:
            yield
            self.wait()

    @property
    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in self._writes)

    def wait(self) -> None:
        """Raises the error of any write."""
        while self._writes:
            self._writes.pop(0).result()

    def weights_at(self, update: int) -> dict[str, Tensor]:
        """Whole, on the first worker's host. An earlier update's writes end first."""
        if update != self._update:
            self.wait()
            self._weights = {}
            self._update = update
            self._weights = self._gathered(self._bundle.model.state_dict().items())
        return self._weights

    def rehearse(self) -> None:
        """Makes the copies that a save would hold, and writes nothing."""
        self.weights_at(0)
        self._optimizer_state()

    def save_model(
        self,
        name: str,
        update: int,
        limits: SavingOptions | None = None,
        best: Best | None = None,
    ) -> None:
        """`limits` say which of the numbered checkpoints stay."""
        weights, bundle = self.weights_at(update), self._frozen_bundle()

        def write() -> None:
            self._folder.save_model(name, bundle, weights, best)
            if limits and limits.keep_checkpoints:
                self._folder.keep_latest(limits.keep_checkpoints, update, limits.keep_every)

        self._start(partial(self._writers.on_rank_0, write))

    def save_last(self, state: State) -> None:
        folder, writers, saved = self._folder, self._writers, deepcopy(state)
        weights, bundle = self.weights_at(state.update), self._frozen_bundle()
        moments = self._optimizer_state()
        whole = None if self._sharded else moments

        def write() -> None:
            with ExitStack() as stack:

                def begin() -> Path:
                    with folder.saving():
                        partial = stack.enter_context(replacing(folder.last, CHECKPOINT_FILES))
                        folder.write_last(partial, bundle, weights, whole, saved)
                    return partial

                def end() -> None:
                    with folder.saving():
                        stack.close()

                place = writers.on_rank_0(begin)
                if whole is None:
                    write_shards(place / SHARDS, moments, writers.cpu_group)
                writers.on_rank_0(end)

        self._start(write)
        self._update, self._weights = -1, {}

    def _optimizer_state(self) -> dict[str, Tensor]:
        """This worker's shards, or else the whole of it."""
        if self._sharded:
            return {name: self._on_host(each) for name, each in self._optimizer.state()}
        return self._gathered(self._optimizer.state())

    def _start(self, write: Callable[[], None]) -> None:
        self._writes.append(self._thread.submit(write))
        if not self._copies:
            self.wait()

    def _frozen_bundle(self) -> Bundle:
        """Validation may yet change what the model notes of its task, such as a threshold."""
        bundle = self._bundle
        return Bundle(bundle.model, bundle.tokenizer, deepcopy(bundle.metadata), bundle.origin)

    def _on_host(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=self._copies)

    def _gathered(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """One at a time, so that no device fills up."""
        pieces = ((name, unsharded(tensor)) for name, tensor in tensors)
        return {name: self._on_host(tensor) for name, tensor in pieces if self._workers.is_rank_0}
