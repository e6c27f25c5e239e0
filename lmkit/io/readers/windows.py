"""Groups a stream of inputs into windows, the buffers that are handled together."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_LONGEST_OVERRUN = 16


def in_windows(
    items: Iterable[T],
    size_of: Callable[[T], int],
    count: int,
    size: float,
    can_start: Callable[[T], bool] | None = None,
) -> Iterator[list[T]]:
    """Yield lists that end at `count` items or at `size`, or later at an item that `can_start`."""
    window: list[T] = []
    filled = 0.0
    for item in items:
        fullness = max(len(window) / count, filled / size)
        if can_start and fullness >= (1 if can_start(item) else _LONGEST_OVERRUN):
            yield window
            window, filled = [], 0
        window.append(item)
        filled += size_of(item)
        # Without waiting for the next item, which a person may have yet to type.
        if count == 1 or (not can_start and (len(window) >= count or filled >= size)):
            yield window
            window, filled = [], 0
    if window:
        yield window
