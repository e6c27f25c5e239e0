"""Progress reports. The library says how far it is; a front end may show that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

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


def track(title: str, total: int | None = None, done: int = 0) -> AbstractContextManager[Report]:
    return _display(title, total, done)
