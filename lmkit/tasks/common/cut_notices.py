"""The notice that says how many inputs were cut to fit the model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from lmkit.progress import log

CutTally = Counter[tuple[str, bool]]
"""For each notice, how many inputs were cut and how many were not."""


_tally = ContextVar[CutTally | None]("tally", default=None)


def report_cut(too_long: np.ndarray, what: str, limit: int, advice: str = "") -> None:
    report_cut_count(int(too_long.sum()), too_long.size, what, limit, advice)


def report_cut_count(count: int, total: int, what: str, limit: int, advice: str = "") -> None:
    notice = f"{what} are cut to fit in {limit} tokens{advice}"
    report_cut_tally(Counter({(notice, True): int(count), (notice, False): int(total - count)}))


def report_cut_tally(tally: CutTally) -> None:
    if (outer := _tally.get()) is not None:
        outer.update(tally)
        return
    for (notice, is_cut), count in tally.items():
        if is_cut and count:
            log.warning(f"{count:,} of {count + tally[notice, False]:,} {notice}")


@contextmanager
def tallying_cuts() -> Iterator[CutTally]:
    """Gathers the notices about cut inputs, so that one can cover work that is done in parts."""
    before = _tally.set(tally := CutTally())
    try:
        yield tally
    finally:
        _tally.reset(before)
