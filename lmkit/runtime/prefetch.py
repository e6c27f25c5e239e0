"""Builds a device's batches ahead of time, in processes of their own."""

import gc
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader


@dataclass
class _Pickling:
    """As bytes, since a loader would spend a file descriptor on each of a result's tensors."""

    work: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> bytes:
        return pickle.dumps(self.work(item))


def prefetch(work: Callable[[Any], Any], items: Iterable[Any], processes: int) -> Iterator[Any]:
    if not processes:
        yield from map(work, items)
        return
    dataset: Any = _Pickling(work)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=items,
        num_workers=processes,
        worker_init_fn=_set_up_loader,
        # Forked processes share mapped data and closures with their parent.
        multiprocessing_context="fork",
    )
    loaded: Any = iter(loader)
    try:
        yield from map(pickle.loads, loaded)
    finally:
        # At exit Python would send them SIGTERM, which they ignore, and then wait for ever.
        loaded.__del__()


def _set_up_loader(_: int) -> None:
    """It leaves signals to its parent, and garbage too, as freeing a GPU's would call CUDA."""
    gc.freeze()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
