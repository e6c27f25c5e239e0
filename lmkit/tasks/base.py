"""What every task has, whichever roles it serves."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.models.draft import Draft
from lmkit.options import NoOptions, UserOptions
from lmkit.progress import log
from lmkit.registry import tasks
from lmkit.tasks.schema import Schema
from lmkit.tokenization.tokenizer import Tokenizer

CutTally = Counter[tuple[str, bool]]
"""For each notice, how many inputs were cut and how many were not."""
_tally = ContextVar[CutTally | None]("tally", default=None)


class BaseTask:
    Options: ClassVar[type] = NoOptions
    schema: ClassVar[Schema]
    compares: ClassVar[str | None] = None
    """The kind of metric that can score its outputs."""

    def __init__(self, options: Any, bundle: Bundle) -> None:
        if bundle.tokenizer.source and self.compares != "text":
            raise LmkitError(
                "this model reads with one tokenizer and writes with another, so it only "
                f"generates: it can do --task seq2seq and translation, but not {self.name}"
            )
        self.options, self.bundle = options, bundle

    @classmethod
    def generates(cls) -> bool:
        return False

    @classmethod
    def usual_options(cls, bundle: Bundle) -> dict[str, Any]:
        """Those in which the paper of the model's family differs from the task's defaults."""
        listed = bundle.family.task_defaults.items()
        return next((options for name, options in listed if tasks[name] is cls), {})

    @property
    def name(self) -> str:
        return next(name for name, kind in tasks.entries().items() if kind is type(self))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.tokenizer

    @property
    def cuts_start(self) -> bool:
        """A published model's tokenizer may say that a long text keeps its end."""
        return bool(self.bundle.trained_for.fitted.get("cuts_start"))

    def length_limit(self, chosen: int | None, flag: str, usual: int | None = None) -> int:
        positions = self.bundle.config.positions
        if chosen and chosen > positions:
            raise LmkitError(f"{flag} {chosen} is more than the model's {positions} positions")
        published = self.bundle.trained_for.fitted.get("longest_input", positions)
        return chosen or min(usual or positions, published)


def task_of(bundle: Bundle) -> BaseTask:
    """The task that a model was trained for, as it was set up then."""
    kind = tasks[bundle.trained_for.task or bundle.family.objective]
    # A plug-in for the first release may change its model as it is set up.
    bundle = bundle if kind.__module__.startswith("lmkit.") else Draft.of(bundle)
    return kind(UserOptions(bundle.trained_for.options).take(kind.Options), bundle)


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
