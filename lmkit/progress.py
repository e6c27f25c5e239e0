"""Notices and progress. The library says how far it is; a front end may show that."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_kept = ContextVar[list[str] | None]("kept", default=None)
log = logging.getLogger("lmkit")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def spelled_out(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def amount_of_time(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 48 * 60:
        return f"{minutes / (24 * 60):,.1f} days"
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 100 else f"{seconds:.0f} s"


def amount_of_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _is_shown(record: logging.LogRecord) -> bool:
    if (kept := _kept.get()) is not None and record.levelno >= logging.WARNING:
        kept.append(record.getMessage())
    return kept is None


log.addFilter(_is_shown)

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
def quiet() -> Iterator[list[str]]:
    """Keep this thread's notices from the log. The list that it gives collects the warnings."""
    kept: list[str] = []
    before = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(before)


def counter(report: Report, done: int, note: str) -> Callable[[int], None]:
    """For work that knows only how much it has just finished."""

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        report(done, note)

    return advance
