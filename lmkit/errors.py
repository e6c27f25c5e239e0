"""The exceptions that users are meant to see, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class LmkitError(Exception):
    """A fault that the user can mend. The message names the file, line or option."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the work to stop. Training has saved its state by then."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


def unknown(kind: str, name: str, known: Iterable[str]) -> LmkitError:
    """The error for a name that is not among the known ones."""
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return LmkitError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}")


def not_numbers() -> LmkitError:
    causes = "its weights are damaged, or --precision is too low"
    return LmkitError(f"the model's scores are not numbers: {causes}")
