"""Logits processors: penalties, bans, forced tokens, and sampling's temperature and cuts.

Each changes a step's scores, which are (requests, beams, vocabulary).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.generation.config import GenerationConfig
from lmkit.runtime.devices import constant

NO_TOKEN = -1
"""Stands for no token, as in the history before a short prompt."""


class StepInputs(NamedTuple):
    """All that the host knows of a step beforehand. Each field has a row for each request."""

    positions: Tensor
    fresh: Tensor
    """For each beam, the entry of the cache that its last token gets."""
    end_penalty: Tensor
    """Minus infinity until it may end, and then 0."""
    forced: Tensor
    """The only token that it may write, or NO_TOKEN. With no rows, none has such a token."""
    draws: Tensor
    """For each beam. Above 0 and at most 1, so that a draw never lands on a banned token."""
    temperature: Tensor
    top_p: Tensor
    end_reward: Tensor
    """An end's score gains so many times its own size."""
    is_opening: Tensor
    """This step writes the first token that is not forced."""
    steps_left: Tensor


def apply_penalties(
    scores: Tensor,
    history: Tensor,
    inputs: Tensor,
    step_inputs: StepInputs,
    config: GenerationConfig,
) -> None:
    """The rules that depend on a score's size, and so differ on logits and on log-probabilities."""
    if config.biases:
        add_sequence_biases(scores, history, config.biases)
    if config.input_reward:
        apply_repetition_penalty(
            scores, inputs[:, None].expand(-1, scores.size(1), -1), 1 / config.input_reward
        )
    if config.repetition_penalty != 1:
        apply_repetition_penalty(scores, history, config.repetition_penalty)
    for token in config.end_tokens if config.end_reward else ():
        scores[:, :, token].add_(scores[:, :, token].abs() * step_inputs.end_reward[:, None])


def process_logits(
    log_probs: Tensor,
    history: Tensor,
    inputs: Tensor,
    step_inputs: StepInputs,
    config: GenerationConfig,
) -> None:
    """Applies all the processors. What is left sums to 1 only with `renormalize`."""
    if not config.penalises_logits:
        apply_penalties(log_probs, history, inputs, step_inputs, config)
    if config.no_repeat_ngram:
        ban_repeated_ngrams(log_probs, history, history, config.no_repeat_ngram)
    if config.input_no_repeat_ngram:
        copied = inputs[:, None].expand(-1, history.size(1), -1)
        ban_repeated_ngrams(log_probs, history, copied, config.input_no_repeat_ngram)
    if config.banned_phrases:
        add_sequence_biases(
            log_probs, history, tuple((-math.inf, *x) for x in config.banned_phrases)
        )
    if config.bans:
        config.bans.apply(log_probs, history)
    for opener in config.banned_first_tokens:
        log_probs[:, :, opener].masked_fill_(step_inputs.is_opening[:, None], -torch.inf)
    for token in (*config.banned_tokens, config.pad_token if config.rules == "fairseq" else None):
        if token is not None:
            log_probs[:, :, token].fill_(-torch.inf)
    if config.unkpen and config.unknown_token is not None:
        log_probs[:, :, config.unknown_token].sub_(config.unkpen)
    for token in config.end_tokens:
        log_probs[:, :, token].add_(step_inputs.end_penalty[:, None])
    if len(step_inputs.forced):
        _force(log_probs, step_inputs.forced[:, None, None], config)
    if config.renormalize:
        log_probs -= log_probs.logsumexp(2, keepdim=True).nan_to_num_(neginf=0)


def _force(log_probs: Tensor, forced: Tensor, config: GenerationConfig) -> None:
    tokens, is_free = forced.clamp(min=0).expand(-1, log_probs.size(1), 1), forced == NO_TOKEN
    cost = log_probs.gather(2, tokens)
    if config.rules != "fairseq":
        cost = cost.masked_fill(~is_free, 0)
    log_probs.add_(is_free.float().log()).scatter_(2, tokens, cost)


def apply_repetition_penalty(scores: Tensor, history: Tensor, penalty: float) -> None:
    """Lower the score of each token in a beam's history, once however often it is there."""
    tokens = torch.where(history == NO_TOKEN, history[:, :, -1:], history)
    seen = scores.gather(2, tokens)
    scores.scatter_(2, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))


def ban_repeated_ngrams(log_probs: Tensor, history: Tensor, known: Tensor, size: int) -> None:
    """Ban each token that in `known` follows the last `size` - 1 tokens of a beam's history."""
    if (count := known.size(2) - size + 1) <= 0 or history.size(2) < size - 1:
        return
    matches = known[:, :, :count] != NO_TOKEN
    for offset in range(size - 1):
        matches &= known[:, :, offset : offset + count] == history[:, :, offset + 1 - size, None]
    log_probs.scatter_add_(2, known[:, :, -count:].clamp(min=0), (~matches).float().log())


def add_sequence_biases(scores: Tensor, history: Tensor, biases: tuple[tuple, ...]) -> None:
    """Each bias goes to the last token of its run, in the beams that end with the others."""
    runs = constant(_right_aligned_runs, scores.device, biases)
    amounts, before = constant(_amounts, scores.device, biases), runs[:, :-1]
    latest = F.pad(history, (before.size(1) - history.size(2), 0), value=NO_TOKEN)
    matches = ((latest[:, :, None] == before) | (before == NO_TOKEN)).all(3)
    scores.index_add_(2, runs[:, -1], torch.where(matches, amounts, 0))


def _right_aligned_runs(biases: tuple[tuple, ...]) -> Tensor:
    width = max(map(len, biases))
    return torch.tensor([[NO_TOKEN] * (width - len(run)) + run for _, *run in biases])


def _amounts(biases: tuple[tuple, ...]) -> Tensor:
    return torch.tensor([float(amount) for amount, *_ in biases])


def sampling_probabilities(
    log_probs: Tensor, step_inputs: StepInputs, config: GenerationConfig
) -> Tensor:
    """Temperature, and then each cut in transformers' order. The result is not normalised."""
    logits = log_probs / step_inputs.temperature[:, None, None]
    if config.top_h:
        _keep_low_entropy(logits, config.top_h)
    if 0 < config.top_k < logits.size(-1):
        logits.masked_fill_(logits < logits.topk(config.top_k).values[..., -1:], -torch.inf)
    probabilities = logits.softmax(-1).nan_to_num_(0)
    if config.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= step_inputs.top_p[:, None, None]
        beyond[..., 0].fill_(False)
        probabilities.scatter_(-1, order, ranked.masked_fill_(beyond, 0))
    if config.min_p:
        probabilities = _at_least(
            probabilities, config.min_p * probabilities.amax(-1, keepdim=True)
        )
    if config.typical_p:
        probabilities = _typical(_normalised(probabilities), config.typical_p)
    if config.epsilon_cutoff:
        probabilities = _at_least(_normalised(probabilities), config.epsilon_cutoff)
    if eta := config.eta_cutoff:
        probabilities = _normalised(probabilities)
        least = (math.sqrt(eta) * (-_entropy(probabilities)).exp()).clamp(max=eta)
        probabilities = _at_least(probabilities, least)
    return probabilities


def _normalised(probabilities: Tensor) -> Tensor:
    return (probabilities / probabilities.sum(-1, keepdim=True)).nan_to_num_(0)


def _entropy(probabilities: Tensor) -> Tensor:
    return -torch.xlogy(probabilities, probabilities).sum(-1, keepdim=True)


def _at_least(probabilities: Tensor, least: Tensor | float) -> Tensor:
    """The likeliest token always stays."""
    return probabilities * (probabilities >= probabilities.amax(-1, keepdim=True).clamp(max=least))


def _typical(probabilities: Tensor, share: float) -> Tensor:
    """Those whose surprisal is nearest to the entropy (Meister et al., 2023)."""
    distances = (probabilities.log() + _entropy(probabilities)).abs()
    ranked, order = distances.sort()
    count = (probabilities.gather(-1, order).cumsum(-1) < share).sum(-1, keepdim=True)
    return probabilities * (distances <= ranked.gather(-1, count.clamp(max=ranked.size(-1) - 1)))


def _keep_low_entropy(logits: Tensor, share: float) -> None:
    """As in transformers, the entropy is that of the hundred likeliest tokens."""
    best, tokens = logits.topk(min(100, logits.size(-1)))
    terms = -torch.xlogy(chances := best.softmax(-1), chances)
    beyond = terms.cumsum(-1) > share * terms.sum(-1, keepdim=True)
    beyond[..., 0].fill_(False)
    logits.fill_(-torch.inf).scatter_(-1, tokens, best.masked_fill(beyond, -torch.inf))
