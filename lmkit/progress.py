"""Notices and progress. The library says how far it is; a front end may show that."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_is_quiet = ContextVar("is_quiet", default=False)
log = logging.getLogger("lmkit")
log.addFilter(lambda record: not _is_quiet.get())

Report = Callable[[int, str], None]
"""Takes the amount done so far and a short note."""

Display = Callable[[str, int | None, int], AbstractContextManager[Report]]
"""Takes a title, the total if it is known, and the amount done at the start."""


@contextmanager
def _silent(title: str, total: int | None, done: int) -> Iterator[Report]:
    yield lambda done, note: None


_display: Display = _silent


def show_with(display: Display) -> None:
    global _display
    _display = display


def track(
    title: str, total: int | None = None, done: int = 0, shown: bool = True
) -> AbstractContextManager[Report]:
    return (_display if shown else _silent)(title, total, done)


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back this thread's notices, for work that repeats what has been reported."""
    before = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(before)


def counter(report: Report, done: int, note: str) -> Callable[[int], None]:
    """For work that knows only how much it has just finished."""

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        report(done, note)

    return advance
