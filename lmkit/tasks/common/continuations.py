"""How likely a left-to-right language model finds an ending, after a context."""

from typing import Any

import numpy as np

from lmkit.criteria.base import losses_by_sequence
from lmkit.data.examples import NO_TARGET, Example, Examples, LazyRandom, Sequence, joined
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.nn.packed import starts_of
from lmkit.tasks.base import task_of
from lmkit.tasks.common.windows import Windowing


def continues_text(bundle: Bundle) -> bool:
    return getattr(task_of(bundle), "continues", False) and "vocabulary" in bundle.metadata.heads


def mean_log_probs(
    pairs: list[tuple[Any, Any]], bundle: Bundle, engine: Engine, long_texts: str
) -> tuple[np.ndarray, np.ndarray]:
    """Of the tokens of each pair's ending, over its context's windows; and whether that was cut."""
    opening = [bundle.tokenizer["eos"]] if bundle.has_role("eos") else []
    positions = bundle.config.positions
    contexts, endings = (np.array(list(map(len, side))) for side in zip(*pairs, strict=True))
    rooms = positions + 1 - len(opening) - endings
    if rooms.min() < 1 or not endings.all():
        raise LmkitError(
            f"a choice, or --template with a label, must have 1 to {positions - 1} tokens"
        )

    views = [
        Windowing(room, long_texts, cuts_start=True).windows([context])
        for (context, _), room in zip(pairs, rooms.tolist(), strict=True)
    ]
    counts = list(map(len, views))
    scored = [(x, ending) for own, (_, ending) in zip(views, pairs, strict=True) for (x,) in own]

    def build(index: int, _: LazyRandom) -> Example:
        context, ending = scored[index]
        given = joined(opening if len(context) else opening or ending[:1], context)
        ids = joined(given, ending)
        targets = np.where(np.arange(len(ids)) < len(given), NO_TARGET, ids)
        return Example([Sequence(ids[:-1], targets=targets[1:])])

    sizes = np.repeat(np.minimum(contexts, rooms) + endings, counts)
    examples = Examples(sizes, build, sparse=True)
    means = engine.outputs(examples, lambda *x: [-own.mean() for own in losses_by_sequence(*x)])
    sums = np.add.reduceat(np.array(means, float), starts_of(np.array(counts)))
    return sums / counts, (contexts > rooms) & (long_texts == "cut")
