"""How likely a left-to-right language model finds an ending, after a context."""

from typing import Any

import numpy as np

from lmkit.criteria.base import losses_by_sequence
from lmkit.data.examples import NO_TARGET, Example, Examples, LazyRandom, Sequence, joined
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.tasks.base import task_of


def continues_text(bundle: Bundle) -> bool:
    return getattr(task_of(bundle), "continues", False) and "vocabulary" in bundle.metadata.heads


def mean_log_probs(
    pairs: list[tuple[Any, Any]], bundle: Bundle, engine: Engine
) -> tuple[np.ndarray, np.ndarray]:
    """Of the tokens of each pair's ending; and whether its context had to lose its start."""
    opening = [bundle.tokenizer["eos"]] if bundle.has_role("eos") else []
    positions = bundle.config.positions
    contexts, endings = (np.array(list(map(len, side))) for side in zip(*pairs, strict=True))
    rooms = positions + 1 - len(opening) - endings
    if rooms.min() < 1 or not endings.all():
        raise LmkitError(
            f"a choice, or --template with a label, must have 1 to {positions - 1} tokens"
        )

    def build(index: int, _: LazyRandom) -> Example:
        context, ending = pairs[index]
        given = joined(opening if len(context) else opening or ending[:1], context[-rooms[index] :])
        ids = joined(given, ending)
        targets = np.where(np.arange(len(ids)) < len(given), NO_TARGET, ids)
        return Example([Sequence(ids[:-1], targets=targets[1:])])

    examples = Examples(np.minimum(contexts, rooms) + endings, build, sparse=True)
    means = engine.outputs(examples, lambda *x: [-own.mean() for own in losses_by_sequence(*x)])
    return np.array(means, float), contexts > rooms
