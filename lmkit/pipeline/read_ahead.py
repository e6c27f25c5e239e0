"""Generates for a stream of windows, with a batch that stays full from one window to the next."""

from collections import deque
from collections.abc import Iterator
from typing import TypeVar

from lmkit import progress
from lmkit.engine.caller import finishing
from lmkit.engine.engine import longest_first
from lmkit.errors import LmkitError
from lmkit.generation.scheduler import Scheduler
from lmkit.pipeline.generation import Generation

T = TypeVar("T")


def finished_in_order(
    windows: Iterator[tuple[T, Generation]],
    scheduler: Scheduler,
    most_open: int,
    done: int,
    shown: bool,
) -> Iterator[tuple[T, Generation]]:
    """Each window, once its requests are done. Later ones are read as the queue runs low.

    If one cannot be read, those before it are still answered. The progress bar starts at `done`.
    """
    opened: deque[tuple[T, Generation]] = deque()
    failures: list[LmkitError] = []

    def top_up() -> None:
        try:
            while not (failures or (opened and not scheduler.is_running_low)):
                if len(opened) == most_open or not (window := next(windows, None)):
                    return
                requests = window[1].requests
                scheduler.append(*(requests[index] for index in longest_first(requests)))
                opened.append(window)
        except LmkitError as error:
            failures.append(error)

    try:
        top_up()
        while opened:
            # The bar is away while results are written, which may go to the same terminal.
            with progress.track("generating", done=done, shown=shown) as report:
                for count in finishing(scheduler, opened[0][1].requests):
                    report(done := done + count, "done")
                    top_up()
            yield opened.popleft()
            top_up()
    finally:
        for request in (each for _, generation in opened for each in generation.requests):
            request.cancel()
    if failures:
        raise failures[0]
