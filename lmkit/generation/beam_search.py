"""One step of beam search. Greedy search is a beam of 1, and sampling chooses by chance.

It runs on the device, keeps its shapes and never asks the host, so that a CUDA graph can hold it.
Sequences end at the right edge of their tensors, and each step moves them one place to the left.
requests.py follows the beams on the host: it keeps the finished hypotheses, and decides to stop.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lmkit.generation.config import GenerationConfig
from lmkit.generation.logits_processors import StepInputs, process_logits, sampling_probabilities
from lmkit.generation.terms import candidates_with_terms
from lmkit.kernels.candidates import best_candidates


class Beams(NamedTuple):
    """The state of requests that have the same width."""

    history: Tensor
    """(requests, beams, length) of tokens. The model has yet to read the last."""
    entries: Tensor
    """(requests, beams, length): where the cache has the keys and values of what it has read."""
    sources: Tensor
    """(requests, length): the same for the encoder's states."""
    inputs: Tensor
    """(requests, length): the tokens of the source, or else of the prompt."""
    terms: Tensor
    """(requests, length): the tokens that terms.py has to get into the output."""
    sums: Tensor
    """(requests, beams) of summed log-probabilities. Minus infinity if unused; 0 if alone."""


class Candidates(NamedTuple):
    """Ways to extend the beams. The first three fields are (requests, candidates)."""

    sums: Tensor
    parents: Tensor
    tokens: Tensor
    likeliest: Tensor
    """(requests, beams, alternatives) of tokens, or (requests, 0) if none are asked for."""
    their_log_probs: Tensor
    stops: Tensor
    """Whether each candidate completes a stop string, or (requests, 0) if there are none."""


def appended(paths: Tensor, latest: Tensor) -> Tensor:
    return torch.cat([paths[:, :, 1:], latest[:, :, None]], 2)


def beam_search_step(
    beams: Beams, log_probs: Tensor, step_inputs: StepInputs, config: GenerationConfig
) -> tuple[Beams, Candidates]:
    """Extends the beams with the best candidates that do not end, as `Request.advance` will."""
    process_logits(log_probs, beams.history, beams.inputs, step_inputs, config)
    alternatives = _likeliest(log_probs, config.alternatives)
    if config.term_length:
        asked = (beams.terms, step_inputs.steps_left)
        best = candidates_with_terms(log_probs, beams.sums, beams.history, *asked, config)
    else:
        best = (_sampled if config.sampling else _best)(log_probs, beams.sums, step_inputs, config)
    sums, parents, tokens = best
    stops = tokens[:, :0]
    if config.stop_matcher:
        stops = config.stop_matcher.completed(beams.history, parents, tokens)
        sums = sums.masked_fill(stops, -torch.inf)
    found = Candidates(*best, *alternatives, stops)
    for token in config.end_tokens:
        sums = sums.masked_fill(found.tokens == token, -torch.inf)
    sums, order = (x[:, : config.width] for x in sums.sort(descending=True, stable=True))
    history, entries = beams.history, beams.entries
    if config.width > 1:
        parents = found.parents.gather(1, order)[:, :, None]
        history, entries = (x.gather(1, parents.expand_as(x)) for x in (history, entries))
    else:
        sums = beams.sums
    history = appended(history, found.tokens.gather(1, order))
    return beams._replace(history=history, entries=entries, sums=sums), found


def _likeliest(log_probs: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    if not count:
        return (nothing := log_probs.new_empty(len(log_probs), 0)), nothing
    values, tokens = log_probs.topk(min(count, log_probs.size(2)))
    return tokens, values


def _best(
    log_probs: Tensor, sums: Tensor, step_inputs: StepInputs, config: GenerationConfig
) -> tuple[Tensor, Tensor, Tensor]:
    """So many that enough remain if each beam ends in every way that it can."""
    vocabulary, endings = log_probs.size(2), max(len(config.end_tokens), 1)
    best, places = best_candidates(log_probs, sums, min(1 + endings, vocabulary) * config.width)
    return best, places // vocabulary, places % vocabulary


def _sampled(
    log_probs: Tensor, sums: Tensor, step_inputs: StepInputs, config: GenerationConfig
) -> tuple[Tensor, Tensor, Tensor]:
    totals = sampling_probabilities(log_probs, step_inputs, config).cumsum(2)
    tokens = torch.searchsorted(totals, step_inputs.draws[:, :, None] * totals[:, :, -1:])
    parents = torch.arange(config.width, device=sums.device).expand_as(sums)
    return sums + log_probs.gather(2, tokens)[:, :, 0], parents, tokens[:, :, 0]
