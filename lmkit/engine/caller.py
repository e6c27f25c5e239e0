"""How a caller waits for an engine's work. The server and validation each have their own way."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from lmkit.data.examples import Examples
from lmkit.generation.queue import Queue

T = TypeVar("T")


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

    def wait(
        self, queue: Queue, jobs: list[Any], on_done: Callable[[int], None] | None = None
    ) -> None:
        """Submits jobs, and returns when all are done. The first error cancels the others."""
        queue.submit(*jobs)
        try:
            while jobs:
                queue.advance()
                done = {job for job in jobs if job.is_done}
                for job in done:
                    job.raise_any_error()
                jobs = [job for job in jobs if job not in done]
                if done and on_done:
                    on_done(len(done))
        finally:
            for job in jobs:
                job.cancel()
