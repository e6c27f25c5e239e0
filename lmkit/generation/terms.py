"""Beam search that has to write some terms: dynamic beam allocation (Post and Vilar, 2018).

Beams compete only with those that have written as many terms, and none ends before it has all.
A term has two forms: its tokens within a text, and the token before an output with those that
open one.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.generation.config import GenerationConfig
from lmkit.generation.logits_processors import NO_TOKEN
from lmkit.runtime.devices import constant
from lmkit.text.words import is_in_word
from lmkit.tokenization.tokenizer import Tokenizer

_REWARD = 2.0
"""Nats for each token of a term, in choosing beams. A hard term is else given up halfway."""


def candidates_with_terms(
    log_probs: Tensor,
    sums: Tensor,
    history: Tensor,
    terms: Tensor,
    steps_left: Tensor,
    config: GenerationConfig,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums, parents and tokens, in the order in which they are to be kept."""
    terms = terms.view(len(terms), 1, -1, 2, config.term_length or 1)
    lengths, (progress, ends_term) = (terms != NO_TOKEN).sum(4), _progress(history, terms)
    is_met = (progress == lengths).any(3)
    following = terms.expand(*progress.shape, -1).gather(
        4, progress.clamp(max=terms.size(4) - 1)[..., None]
    )[..., 0]
    forms = torch.arange(2, device=terms.device)
    is_open = ~is_met[..., None] & (progress >= forms)

    starts_in_word, ends_in_word = constant(_as_masks, terms.device, config.word_edges)
    runs_on = (ends_term & ends_in_word[history[:, :, -1]])[:, :, None] & starts_in_word
    allowed = log_probs.masked_fill(runs_on, -torch.inf)
    free_sums, free_tokens = _free_choices(allowed, ~is_met.all(2), config)
    asked = following.flatten(2).clamp(min=0)
    asked_sums = log_probs.gather(2, asked).masked_fill(~is_open.flatten(2), -torch.inf)
    tokens = torch.cat([asked, free_tokens], 2)
    totals = sums[:, :, None] + torch.cat([asked_sums, free_sums], 2)
    is_repeat = _earlier_alike(tokens, totals) > 0

    # (requests, beams, candidates, terms, forms)
    advances = (tokens[..., None, None] == following[:, :, None]) & is_open[:, :, None]
    completes = (advances & (progress + 1 == lengths)[:, :, None]).any(4)
    is_within = (advances.any(4) & ~completes).any(3)
    is_done = is_met[:, :, None] | completes
    banks = 2 * is_done.sum(3) + is_within
    begun = (advances * (progress + 1 - forms)[:, :, None]).amax(4).masked_fill(is_done, 0)
    written = (is_done * lengths[:, :, None, :, 0]).sum(3) + begun.amax(3)

    # Near the length limit, a beam may not use up the room that its terms need.
    owed = lengths[..., 0].sum(2, keepdim=True) - written
    room = (steps_left - 1 - int(config.force_end)).clamp(min=0)[:, None, None]
    is_late = owed > torch.maximum(
        room, owed.masked_fill(totals == -torch.inf, 1 << 30).amin((1, 2), keepdim=True)
    )

    totals = totals.masked_fill(is_repeat | is_late, -torch.inf).flatten(1)
    order = (totals + _REWARD * written.flatten(1)).argsort(descending=True, stable=True)
    totals = totals.gather(1, order)
    ranks = _earlier_alike(banks.flatten(1).gather(1, order), totals)
    turns = ranks.masked_fill(totals == -torch.inf, ranks.size(1)).argsort(stable=True)
    totals, order = (x.gather(1, turns[:, : 2 * config.width]) for x in (totals, order))
    chosen = tokens.flatten(1).gather(1, order)
    # The beams are then the first that go on, and not the best ones.
    goes_on = ~_is_end(chosen, config)
    totals = totals.masked_fill(goes_on & (goes_on.cumsum(1) > config.width), -torch.inf)
    return totals, order // tokens.size(2), chosen


@lru_cache(8)
def word_edges(tokenizer: Tokenizer, rows: int) -> bytes:
    """Which tokens start with a word's letter, and then which end with one.

    A term is written as whole words, so none of the first kind may follow one of the second.
    """
    texts = [each.decode(errors="replace") for each in tokenizer.spellings(rows)]
    return bytes([is_in_word(x[:1]) for x in texts] + [is_in_word(x[-1:]) for x in texts])


def _as_masks(edges: bytes) -> Tensor:
    return torch.tensor(list(edges), dtype=torch.bool).view(2, -1)


def _progress(history: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """How many tokens of each term's form a beam has written, and whether it ends with a term."""
    width = terms.size(4)
    unwritten = NO_TOKEN - 1
    runs = F.pad(history, (0, width - 1), value=unwritten).unfold(2, width, 1)[:, :, None, None]
    wanted = terms[:, :, :, :, None]
    is_equal = (runs == wanted) & (wanted != NO_TOKEN)
    fits = (is_equal | (runs == unwritten) | (wanted == NO_TOKEN)).all(5)
    is_whole = (is_equal == (wanted != NO_TOKEN)).all(5)
    is_last = ((runs == unwritten) == (wanted == NO_TOKEN)).all(5)
    return (is_equal.sum(5) * fits).amax(4), (is_whole & is_last).flatten(2).any(2)


def _free_choices(
    log_probs: Tensor, owes_terms: Tensor, config: GenerationConfig
) -> tuple[Tensor, Tensor]:
    """Each beam's best tokens. One that would end too early gets none, or it would ramble on."""
    values, tokens = log_probs.topk(min(config.width, log_probs.size(2)))
    is_end = _is_end(tokens, config)
    is_barred = owes_terms[:, :, None] & (is_end | is_end[:, :, :1])
    return values.masked_fill(is_barred, -torch.inf), tokens


def _is_end(tokens: Tensor, config: GenerationConfig) -> Tensor:
    return sum((tokens == end for end in config.end_tokens), torch.zeros_like(tokens)) > 0


def _earlier_alike(values: Tensor, sums: Tensor) -> Tensor:
    """For each candidate in the last dimension, how many live ones before it have its value."""
    alike = (values[..., None] == values[..., None, :]) & (sums > -torch.inf)[..., None, :]
    return alike.tril(-1).sum(-1)
