"""Exact search among stored vectors, a block at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lmkit.kernels.linear import linear
from lmkit.runtime.devices import to_device, to_host
from lmkit.tasks.finetuning.embedding import DISTANCE_ORDERS

_NUMBERS_AT_ONCE = 1 << 23
_NO_ROWS = np.zeros(0, int)


@torch.no_grad()
def nearest(
    queries: np.ndarray,
    stored: np.ndarray | Tensor,
    count: int,
    similarity: str,
    device: torch.device,
    left_out: np.ndarray = _NO_ROWS,
    owners: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The best scores and their rows, best first. For cosines, both sides have length 1.

    Of the rows that have the same number in `owners`, which rises, only the best one counts.
    """
    owners = np.arange(len(stored)) if owners is None else owners
    asked, count = to_device(queries, device), min(count, owners[-1] + 1 - len(left_out))
    size = max(_NUMBERS_AT_ONCE // max(queries.shape), count)
    scores, rows = asked.new_empty(len(asked), 0), asked.new_empty(len(asked), 0, dtype=torch.int64)
    edges = np.unique([*owners.searchsorted(owners[::size]), len(stored)]).tolist()
    for start, end in pairwise(edges):
        block = to_device(stored[start:end], device)
        order = DISTANCE_ORDERS.get(similarity)
        values = -torch.cdist(asked, block, order) if order else linear(asked, block)
        if len(within := left_out[(left_out >= start) & (left_out < end)]):
            values.index_fill_(1, to_device(within - start, device), -torch.inf)
        if owners[end - 1] - owners[start] + 1 < end - start:
            _keep_best_of_each(values, to_device(owners[start:end] - owners[start], device))
        best, places = values.topk(min(count, len(block)))
        scores, rows = torch.cat([scores, best], 1), torch.cat([rows, places + start], 1)
        scores, kept = scores.topk(min(count, scores.size(1)))
        rows = rows.gather(1, kept)
    (found,), (numbers,) = to_host([scores]), to_host([rows])
    ranks = np.lexsort((numbers, -found))
    return np.take_along_axis(found, ranks, 1), np.take_along_axis(numbers, ranks, 1)


def _keep_best_of_each(values: Tensor, owners: Tensor) -> None:
    """Of equal scores, the first one stays."""
    owners, places = owners.expand_as(values), torch.arange(len(owners), device=values.device)
    best = torch.full_like(values, -torch.inf).scatter_reduce_(1, owners, values, "amax")
    winners = torch.where(values == best.gather(1, owners), places, len(places))
    first = torch.full_like(winners, len(places)).scatter_reduce_(1, owners, winners, "amin")
    values.masked_fill_(places != first.gather(1, owners), -torch.inf)
