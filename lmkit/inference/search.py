"""The one search loop. Greedy search is a beam of 1; sampling chooses its candidates by chance.

Only the work over the vocabulary runs on the device. The bookkeeping is small, and stays in NumPy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkit.errors import not_numbers
from lmkit.inference.decoder import Ensemble
from lmkit.inference.rules import NOTHING, apply_rules, sampling_probabilities
from lmkit.inference.settings import Search
from lmkit.kernels.devices import to_device


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """Without the prompt; with the end token, if there is one."""
    score: float
    """The sum of natural logarithms, over the length to the power of the penalty."""
    cut: bool
    """It ran into the length limit."""
    log_probs: list[float]
    """For each token."""


class Candidates(NamedTuple):
    """Ways to extend the beams, each field (inputs, candidates)."""

    sums: np.ndarray
    parents: np.ndarray
    tokens: np.ndarray


def run_search(
    decoder: Ensemble,
    prompts: list[np.ndarray],
    limits: np.ndarray,
    numbers: list[int],
    search: Search,
) -> list[list[Hypothesis]]:
    """Each prompt's best outputs, best first.

    `limits` are the most steps for each. `numbers` seed their draws, whatever batch they are in.
    """
    width, start = search.width, max(map(len, prompts))
    padded = [
        np.pad(prompt, (start - len(prompt), 0), constant_values=NOTHING) for prompt in prompts
    ]
    history = np.stack(padded)[:, None].repeat(width, axis=1)
    trails = np.zeros((len(prompts), width, 1), np.float32)  # Each beam's sum after each step.
    if not search.sampling:
        trails[:, 1:] = -np.inf
    chances = [np.random.default_rng([search.seed, number]) for number in numbers]
    finished: list[list[Hypothesis]] = [[] for _ in prompts]
    active = np.arange(len(prompts))
    for step in range(limits.max()):
        at_limit = limits[active] == step + 1
        log_probs, sums = decoder.step(history[:, :, -1]), trails[:, :, -1]
        apply_rules(log_probs, history, step, at_limit, search)
        if search.sampling:
            draws = np.stack([chances[number].random(width) for number in active])
            found = _sample(log_probs, sums, draws, search)
        else:
            found = _best(log_probs, sums, max(len(search.end_tokens), 1))
        if np.isnan(found.sums).any():
            raise not_numbers()

        ends = np.isin(found.tokens, search.end_tokens) | at_limit[:, None]
        # An ending counts only among the best `width` candidates.
        for row, rank in np.argwhere((ends & (found.sums > -np.inf))[:, :width]):
            parent = found.parents[row, rank]
            tokens = [*history[row, parent, start:].tolist(), int(found.tokens[row, rank])]
            trail = np.append(trails[row, parent], found.sums[row, rank])
            cut = bool(at_limit[row]) and (search.force_end or tokens[-1] not in search.end_tokens)
            _record(finished[active[row]], tokens, trail, cut, search)

        open_sums = np.where(ends, -np.inf, found.sums)
        order = np.argsort(-open_sums, axis=1, kind="stable")[:, :width]
        following = Candidates(
            *(np.take_along_axis(part, order, 1) for part in (open_sums, *found[1:]))
        )
        kept = np.array(
            [
                _goes_on(finished[number], best, step + 1, limits[number], search)
                for number, best in zip(active, following.sums[:, 0], strict=True)
            ]
        )
        for row in np.flatnonzero(~kept):
            if not finished[active[row]]:
                # The rules have banned every token, so the best beam ends where it stands.
                tokens = history[row, 0, start:].tolist()
                _record(finished[active[row]], tokens, trails[row, 0], True, search)
        if not kept.any():
            break
        decoder.follow(following.parents, kept)
        history = _extended(history, following.parents, following.tokens)[kept]
        trails = _extended(trails, following.parents, following.sums)[kept]
        active = active[kept]
    return [outputs[: search.nbest] for outputs in finished]


def _extended(paths: np.ndarray, parents: np.ndarray, latest: np.ndarray) -> np.ndarray:
    inherited = np.take_along_axis(paths, parents[:, :, None], axis=1)
    return np.concatenate([inherited, latest[:, :, None]], axis=2)


def _best(log_probs: Tensor, sums: np.ndarray, endings: int) -> Candidates:
    """So many that enough remain if each beam ends in every way that it can."""
    inputs, width, vocabulary = log_probs.shape
    totals = log_probs.add_(to_device(sums, log_probs.device)[:, :, None]).view(inputs, -1)
    values, places = (
        part.cpu().numpy() for part in totals.topk(min((1 + endings) * width, totals.size(1)))
    )
    return Candidates(values, *np.divmod(places, vocabulary))


def _sample(log_probs: Tensor, sums: np.ndarray, draws: np.ndarray, search: Search) -> Candidates:
    totals = sampling_probabilities(log_probs, search).cumsum(2)
    # Above 0 and at most the total, so that the draw never lands on a banned token.
    shares = to_device((1 - draws).astype(np.float32), totals.device)[:, :, None]
    tokens = torch.searchsorted(totals, shares * totals[:, :, -1:])
    sums = sums + log_probs.gather(2, tokens)[:, :, 0].cpu().numpy()
    return Candidates(sums, np.indices(sums.shape)[1], tokens[:, :, 0].cpu().numpy())


def _record(
    outputs: list[Hypothesis], tokens: list[int], trail: np.ndarray, cut: bool, search: Search
) -> None:
    if search.rules == "fairseq" and len(outputs) == search.width:
        return
    score = float(trail[-1]) / max(len(tokens), 1) ** search.lenpen
    outputs.append(Hypothesis(tokens, score, cut, np.diff(trail).tolist()))
    outputs.sort(key=lambda hypothesis: -hypothesis.score)
    del outputs[search.width :]


def _goes_on(
    outputs: list[Hypothesis], best: float, length: int, limit: int, search: Search
) -> bool:
    """`best` is the highest sum among an input's open beams, which have `length` tokens."""
    if best == -np.inf or len(outputs) < search.width:
        return best > -np.inf
    if search.width == 1 or search.stop_when == "enough":
        return False
    if search.stop_when == "hopeless" and search.lenpen > 0:
        length = limit
    return float(best) / float(length) ** search.lenpen > outputs[-1].score
