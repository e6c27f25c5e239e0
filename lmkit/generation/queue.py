"""The bases of a model's two queues, for generation and for forward passes, and of their jobs."""

import threading
from abc import ABC, abstractmethod
from typing import Any

import torch

_LOCK_TIMEOUT = 0.01


class Job:
    """Work in a queue. Any thread may read or cancel it; only its queue changes anything else."""

    is_done = False
    error: Exception | None = None

    def cancel(self) -> None:
        self.is_done = True

    def fail(self, error: Exception) -> None:
        self.error, self.is_done = error, True

    def raise_any_error(self) -> None:
        if self.error:
            try:
                raise self.error
            finally:  # It now refers to the job, and the two would keep a model's memory alive.
                self.error = None


class Queue(ABC):
    """Jobs that wait for a model. It has no thread: whoever waits runs the next batch for all."""

    def __init__(self) -> None:
        self._turn = threading.Lock()

    def advance(self) -> int:
        """Runs a batch, unless another thread does, and returns its size."""
        if not self._turn.acquire(timeout=_LOCK_TIMEOUT):
            return 0
        try:
            with torch.no_grad():
                return self._run_batch()
        finally:
            self._turn.release()

    @abstractmethod
    def submit(self, *jobs: Any) -> None: ...

    @abstractmethod
    def _run_batch(self) -> int: ...

    @property
    @abstractmethod
    def length(self) -> int:
        """The inputs that have yet to run."""

    @property
    def is_idle(self) -> bool:
        return not self.length
