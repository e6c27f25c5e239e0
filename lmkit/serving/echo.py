"""The log-probabilities of a prompt's own tokens, which harnesses for evaluation ask for."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, Sequence
from lmkit.models.model import Model
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.serving.limits import Refusal
from lmkit.tokenization.tokenizer import Tokenizer

_ROWS_AT_ONCE, _BYTES_IN_A_CHARACTER = 128, 4


def prompt_logprobs(
    prompts: list[np.ndarray], count: int, model: LoadedModel
) -> list[dict[str, list[Any]]]:
    """With `count` alternatives. A prompt's first token follows nothing, and so has no score."""
    bundle = model.bundle
    if not model.generative_task.continues or model.others:
        raise Refusal(
            "echo can go with logprobs only for a model that continues its prompt", "echo"
        )
    if (longest := max(map(len, prompts))) > bundle.config.positions + 1:
        problem = f"a prompt of {longest:,} tokens is too long to score"
        raise Refusal(
            f"{problem}; lower the client's max_length to {bundle.config.positions}", "prompt"
        )

    def read(own: Model, states: Tensor, batch: Batch) -> Iterable[Tensor]:
        """For each token: its score, the best scores, and their tokens."""
        rows = []
        for part, tokens in zip(
            states[batch.target_rows].split(_ROWS_AT_ONCE),
            batch.targets.split(_ROWS_AT_ONCE),
            strict=True,
        ):
            scores = model.engine.logits[0](part).float().log_softmax(1)
            best, others = scores.topk(min(count, scores.size(1)))
            rows.append(torch.cat([scores.gather(1, tokens[:, None]), best, others.float()], 1))
        return torch.cat(rows).split(batch.target_counts.tolist())

    scored = [Example([Sequence(ids[:-1], targets=ids[1:])]) for ids in prompts if len(ids) > 1]
    found = iter(model.engine.outputs(Examples.of(scored), read) if scored else ())
    return [_shown(ids, next(found) if len(ids) > 1 else [], bundle.tokenizer) for ids in prompts]


def _texts(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """Where several tokens spell one character, the last of them has it."""
    texts, start = [], 0
    for end in range(1, len(ids) + 1):
        run = ids[start:end]
        text = tokenizer.decode_after(ids[start - 1], run) if start else tokenizer.decode(run)
        is_partial = end < len(ids) and len(run) < _BYTES_IN_A_CHARACTER and text[-1:] in "\ufffd"
        texts.append("" if is_partial else text)
        start = start if is_partial else end
    return texts


def _shown(ids: np.ndarray, rows: Any, tokenizer: Tokenizer) -> dict[str, list[Any]]:
    def text_of(before: int, token: int) -> str:
        return tokenizer.decode_after(before, [token]) or tokenizer.pieces([token])[0]

    texts = _texts(ids.tolist(), tokenizer)
    likeliest = []
    for before, text, (own, *others) in zip(
        ids, texts[1:], map(np.ndarray.tolist, rows), strict=False
    ):
        choices = {text: own}
        for score, token in zip(*np.split(np.array(others), 2), strict=True):
            choices.setdefault(text_of(before, int(token)), float(score))
        likeliest.append(dict(sorted(choices.items(), key=lambda item: -item[1])))
    unscored = [None] * bool(len(ids))
    return {
        "tokens": texts,
        "token_logprobs": [*unscored, *(float(row[0]) for row in rows)],
        "top_logprobs": [*unscored, *likeliest],
        "text_offset": list(accumulate(map(len, texts), initial=0))[:-1],
    }
