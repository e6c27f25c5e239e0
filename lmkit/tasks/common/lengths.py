"""Fits one text, or a pair, into the positions that a model has."""

from dataclasses import dataclass

from lmkit.options import option


@dataclass(frozen=True)
class LengthOptions:
    """Long inputs"""

    max_positions: int | None = option(
        None,
        "Most tokens in one input. Default: what the model can read; 384 for span-qa.",
        aliases=("--max-length",),
        minimum=8,
    )


def truncate_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths left by trimming the longer text until both fit.

    As in transformers, an odd token stays with the text that was longer, or else with the second.
    """
    kept = min(first, max(room - second, (room + (first > second)) // 2))
    return kept, min(second, room - kept)
