"""Score outputs against references, or take a model's perplexity."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkit.commands.runner import LOADING_GROUPS, Runner
from lmkit.errors import LmkitError
from lmkit.options import Given, option
from lmkit.registry import metrics
from lmkit.text.inputs import EncodingOptions, read_parallel


@dataclass(frozen=True)
class ScoreOptions:
    """What to score"""

    metric: tuple[str, ...] = option((), "Repeatable.")
    sys: str = option("-", "The outputs; - is standard input.", aliases=("-s",))
    ref: tuple[str, ...] = option((), "References. Repeatable.", aliases=("-r",))
    input: str | None = option(None, "For perplexity: the text, or the inputs for --ref.")


def option_groups() -> list[type]:
    return [
        ScoreOptions,
        EncodingOptions,
        *(kind.Options for kind in metrics.entries().values()),
        *LOADING_GROUPS,
    ]


def score(**options: Any) -> dict[str, Any]:
    given = Given(options)
    own, encoding = given.take(ScoreOptions), given.take(EncodingOptions).encoding
    if own.input:
        rows = list(read_parallel([Path(name) for name in (own.input, *own.ref)], encoding))
        return Runner(given).perplexity(
            [row[0] for row in rows], [row[1] for row in rows] if own.ref else None
        )
    if not own.ref:
        raise LmkitError("name the references with --ref")
    rows = list(read_parallel([Path(name) for name in (own.sys, *own.ref)], encoding))
    scores: dict[str, Any] = {}
    for name in own.metric or ["bleu"]:
        metric = metrics[name](given.take(metrics[name].Options))
        scores |= metric([row[0] for row in rows], [list(row[1:]) for row in rows]) | metric.notes()
    return scores
