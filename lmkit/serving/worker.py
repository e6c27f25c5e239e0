"""One thread does all the models' work. Each request waits for it on a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lmkit.generation.queue import Job, Queue
from lmkit.serving.limits import Refusal

HUNG_UP = 499
"""The status that proxies record for a client that has gone."""
_SECONDS_ASLEEP, _SECONDS_A_CALLER, _LONGEST_PAUSE = 0.2, 0.003, 0.05


class Call:
    """One HTTP request, as its thread and the worker both see it."""

    def __init__(self, warnings: list[str]) -> None:
        self.warnings = warnings
        self.tokens = 0
        """Those that it has sent through forward passes."""
        self.has_news, self.is_over = threading.Event(), False
        self.jobs: Sequence[Job] = ()

    def end(self) -> None:
        """Frees its places in the queues, and its thread."""
        self.is_over = True
        for job in self.jobs:
            job.cancel()
        self.has_news.set()


class _Watch(NamedTuple):
    queue: Queue
    open_jobs: list[Job]
    each_step: bool


class Worker:
    """Advances all models' queues in turn, on one thread, so that none fight over the cores."""

    def __init__(self) -> None:
        self._queues: dict[Queue, Callable[[int], None]] = {}
        self._watches: dict[Call, _Watch] = {}
        self._has_work, self._has_stopped = threading.Event(), False
        self._arrivals = 0

    def add(self, queue: Queue, count_batch: Callable[[int], None]) -> None:
        self._queues[queue] = count_batch

    def follow(
        self, call: Call, queue: Queue, jobs: Sequence[Job], each_step: bool
    ) -> Iterator[None]:
        """Submits the jobs. It yields when all are done, and before that after steps if asked."""
        call.jobs = jobs
        self._watches[call] = _Watch(queue, list(jobs), each_step)
        queue.submit(*jobs)
        self._arrivals += 1
        self._has_work.set()
        try:
            while True:
                call.has_news.clear()
                is_last = all(job.is_done for job in jobs)
                if self._has_stopped:
                    raise Refusal("the server is stopping", status=503)
                if call.is_over:
                    call.end()
                    raise Refusal("the client has gone", status=HUNG_UP)
                for job in jobs:
                    job.raise_any_error()
                if is_last or each_step:
                    yield
                if is_last:
                    return
                call.has_news.wait()
        finally:
            self._watches.pop(call, None)

    def run(self, goes_on: Callable[[], bool]) -> None:
        try:
            while goes_on():
                self._has_work.clear()
                if not (busy := [queue for queue in self._queues if not queue.is_idle]):
                    self._has_work.wait(_SECONDS_ASLEEP)
                for queue in busy:
                    if count := queue.advance():
                        self._queues[queue](count)
                    self._wait_for_returns(self._tell_callers(queue))
        finally:
            self._has_stopped = True
            for call in self._watches.copy():
                call.end()

    def _wait_for_returns(self, answered: int) -> None:
        """Clients that are answered together tend to ask again together, and can share a pass."""
        deadline = time.monotonic() + min(_SECONDS_A_CALLER * answered, _LONGEST_PAUSE)
        expected = self._arrivals + answered
        while answered > 1 and self._arrivals < expected and time.monotonic() < deadline:
            self._has_work.clear()
            self._has_work.wait(deadline - time.monotonic())

    def _tell_callers(self, queue: Queue) -> int:
        """Returns how many have just got all that they asked for."""
        answered = 0
        for call, (own_queue, jobs, each_step) in self._watches.copy().items():
            if call.is_over:
                # A stream that is dropped halfway never comes back to say so.
                self._watches.pop(call, None)
            elif own_queue is queue:
                while jobs and jobs[-1].is_done:
                    jobs.pop()
                    answered += not jobs
                if each_step or not jobs:
                    call.has_news.set()
        return answered
