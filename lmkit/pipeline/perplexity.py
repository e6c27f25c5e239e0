"""How well a loaded model predicts a text."""

import math
from itertools import islice
from typing import Any

import numpy as np

from lmkit.criteria.base import losses_by_sequence
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.progress import quiet
from lmkit.tasks.generative import GenerativeTask


def perplexity(
    task: GenerativeTask,
    engine: Engine,
    inputs: list[str],
    targets: list[str] | None,
    per_line: bool,
) -> dict[str, Any]:
    """The perplexity of the inputs, or of targets given those inputs."""
    encoded = task.encode_inputs(inputs)
    gold = None
    if targets is not None:
        gold = [np.array(ids, np.int64) for ids in task.tokenizer.encode(targets)]
        if len(gold) != len(encoded):
            raise LmkitError(f"there are {len(encoded)} inputs but {len(gold)} targets")
    examples = task.scored(encoded, gold)
    losses = np.concatenate([[], *(found := engine.outputs(examples, losses_by_sequence))])
    if not len(losses):
        raise LmkitError("there is no text to take the perplexity of")
    mean = float(losses.mean())
    scores = {"perplexity": math.exp(min(mean, 700)), "nll_loss": mean, "tokens": len(losses)}
    if not per_line:
        return scores
    with quiet():  # A long line is several examples.
        counts = [len(task.scored([x], gold and [gold[n]])) for n, x in enumerate(encoded)]
    windows = iter(found)
    lines = (np.concatenate([[], *islice(windows, count)]) for count in counts)
    return scores | {"lines": [{"log_prob": -float(x.sum()), "tokens": len(x)} for x in lines]}
