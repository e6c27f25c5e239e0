"""Rules that change a step's log-probabilities, which are (inputs, beams, vocabulary)."""

import numpy as np
import torch
from torch import Tensor

from lmkit.inference.settings import Search
from lmkit.kernels.devices import to_device

NOTHING = -1
"""Fills the history before a short prompt."""


def apply_rules(
    log_probs: Tensor, history: np.ndarray, step: int, at_limit: np.ndarray, search: Search
) -> None:
    """Banned tokens get minus infinity. The others keep their values, unless `renormalize`."""
    if search.no_repeat_ngram:
        block_repeats(log_probs, history, search.no_repeat_ngram)
    if search.rules == "fairseq" and search.pad_token is not None:
        log_probs[:, :, search.pad_token] = -torch.inf
    if search.banned_tokens:
        banned = to_device(np.array(search.banned_tokens), log_probs.device)
        log_probs.index_fill_(2, banned, -torch.inf)
    if search.unkpen and search.unknown_token is not None:
        log_probs[:, :, search.unknown_token] -= search.unkpen
    if step < search.min_len:
        for token in search.end_tokens:
            log_probs[:, :, token] = -torch.inf
    elif search.min_total_len:
        short = np.flatnonzero((history[:, 0] != NOTHING).sum(1) < search.min_total_len)
        for token in search.end_tokens:
            log_probs[to_device(short, log_probs.device), :, token] = -torch.inf
    if step == 0 and search.first_token is not None:
        _force(log_probs, slice(None), search.first_token, search)
    last = search.end_token if search.forced_token is None else search.forced_token
    if search.force_end and last is not None and at_limit.any():
        inputs = to_device(np.flatnonzero(at_limit), log_probs.device)
        _force(log_probs, inputs, last, search)
    if search.renormalize:
        log_probs -= log_probs.logsumexp(2, keepdim=True).nan_to_num_(neginf=0)


def _force(log_probs: Tensor, inputs: slice | Tensor, token: int, search: Search) -> None:
    cost = log_probs[inputs, :, token].clone() if search.rules == "fairseq" else 0
    log_probs[inputs] = -torch.inf
    log_probs[inputs, :, token] = cost


def block_repeats(log_probs: Tensor, history: np.ndarray, size: int) -> None:
    """Ban each token that once followed the last `size` - 1 tokens of its beam's history."""
    count = history.shape[2] - size + 1
    if count <= 0:
        return
    matches = history[:, :, :count] != NOTHING
    for offset in range(size - 1):
        matches &= history[:, :, offset : offset + count] == history[:, :, count + offset, None]
    inputs, beams, starts = np.nonzero(matches)
    banned = np.stack([inputs, beams, history[inputs, beams, starts + size - 1]])
    log_probs[tuple(to_device(banned, log_probs.device))] = -torch.inf


def sampling_probabilities(log_probs: Tensor, search: Search) -> Tensor:
    """Temperature, then top-k, then top-p. The result is not normalised."""
    logits = log_probs / search.temperature
    if 0 < search.top_k < logits.size(-1):
        logits[logits < logits.topk(search.top_k).values[..., -1:]] = -torch.inf
    probabilities = logits.softmax(-1).nan_to_num_(0)
    if search.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= search.top_p
        beyond[..., 0] = False
        probabilities.scatter_(-1, order, ranked.masked_fill_(beyond, 0))
    return probabilities
