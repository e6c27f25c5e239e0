"""How a caller waits for an engine's work. The server and validation each have their own way."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from lmkit.data.examples import Examples
from lmkit.generation.queue import Queue

T = TypeVar("T")
_JOBS_WATCHED = 4096
"""Jobs run in order, so there is no need to look at all of a long list after each step."""


class Caller:
    """A program that uses an engine. This one has no limits, and advances the queue itself."""

    shards_work = False
    """Its `map` divides the items among workers."""

    def admit_texts(self, count: int, characters: int) -> None:
        """Called before inputs are tokenised. Like the next two, it may refuse them."""

    def admit_tokens(self, count: int) -> None:
        """Called by a task that will run so many tokens in several parts."""

    def admit_examples(self, examples: Examples) -> None:
        """Called before examples go through the model."""

    def map(self, work: Callable[[Any], T], items: list[Any]) -> Iterable[T]:
        return map(work, items)

    def wait(self, queue: Queue, jobs: list[Any]) -> None:
        """Submits jobs, and returns when all are done. The first error cancels the others."""
        queue.submit(*jobs)
        try:
            for _ in finishing(queue, jobs):
                pass
        finally:
            for job in jobs:
                job.cancel()


def finishing(queue: Queue, jobs: list[Any]) -> Iterator[int]:
    """Advances a queue until these jobs are done. After each turn, it yields how many ended."""
    rest, watched = iter(jobs), list[Any]()
    while watched := watched + list(islice(rest, _JOBS_WATCHED - len(watched))):
        if not all(job.is_done for job in watched):
            queue.advance()
        done = {job for job in watched if job.is_done}
        for job in done:
            job.raise_any_error()
        watched = [job for job in watched if job not in done]
        yield len(done)
