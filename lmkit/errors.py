"""The one exception that users are meant to see, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class LmkitError(Exception):
    """A fault that the user can mend. The message names the file, line or option."""


def unknown(kind: str, name: str, known: Iterable[str]) -> LmkitError:
    """The error for a name that is not among the known ones."""
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return LmkitError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}")
