"""Turns a request to stop into a flag, so that the update under way can finish and be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")


@dataclass
class StopRequest:
    """A signal handler that only notes the signal."""

    signal: int = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        # Logging takes locks that the interrupted code may hold.
        if number == signal.SIGINT:
            os.write(2, b"\nsaving after this update; press Ctrl-C again to stop at once\n")


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    with handling([getattr(signal, name) for name in _NAMES if hasattr(signal, name)], request):
        yield request


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """Only the main thread can take signals, so on any other this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


class Abandoned(Exception):
    """A request to stop has cut a validation short."""
