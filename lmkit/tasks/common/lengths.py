"""Fits one text, or a pair, into the positions that a model has."""

from dataclasses import dataclass

import numpy as np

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


def cut_to_fit(
    texts: list[np.ndarray], room: int, in_windows: bool = False, cuts_start: bool = False
) -> list[list[np.ndarray]]:
    """The texts cut to fit. With windows, they move on by half their length until all is seen."""
    kept = truncate_pair(len(texts[0]), sum(map(len, texts[1:])), room)
    parts = [(text, size, len(text) - size) for text, size in zip(texts, kept, strict=False)]
    if cuts_start and not in_windows:
        return [[text[spare:] for text, _, spare in parts]]
    steps = max(-(-2 * spare // max(size, 2)) for _, size, spare in parts) if in_windows else 0
    return [
        [text[spare * step // max(steps, 1) :][:size] for text, size, spare in parts]
        for step in range(steps + 1)
    ]
