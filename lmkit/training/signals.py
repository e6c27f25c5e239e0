"""Turns a request to stop into a flag, so that the update under way can finish and be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")


@dataclass
class StopRequest:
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
    allowed = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _NAMES if allowed and hasattr(signal, name)]
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Abandoned(Exception):
    """A request to stop has cut a validation short."""
