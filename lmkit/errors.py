"""The exceptions that users are meant to see, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class LmkitError(Exception):
    """A fault that the user can mend. The message names the file, line or option."""


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved its state."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


def unknown(kind: str, name: str, known: Iterable[str]) -> LmkitError:
    """The error for a name that is not among the known ones."""
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return LmkitError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}")
