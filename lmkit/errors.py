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
    hint = suggestion(name, choices)
    return LmkitError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question to add to a message, if one of the known names is close to this one."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def not_numbers() -> LmkitError:
    causes = "its weights are damaged, or --precision is too low"
    return LmkitError(f"the model's scores are not numbers: {causes}")
