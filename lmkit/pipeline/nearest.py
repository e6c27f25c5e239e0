"""Exact search among stored vectors, a block at a time."""

import numpy as np
import torch

from lmkit.kernels.linear import linear
from lmkit.runtime.devices import to_device, to_host
from lmkit.tasks.finetuning.embedding import DISTANCE_ORDERS

_NUMBERS_AT_ONCE = 1 << 23
_NO_ROWS = np.zeros(0, int)


@torch.no_grad()
def nearest(
    queries: np.ndarray,
    stored: np.ndarray,
    count: int,
    similarity: str,
    device: torch.device,
    left_out: np.ndarray = _NO_ROWS,
) -> tuple[np.ndarray, np.ndarray]:
    """The best scores and their rows, best first. For cosines, both sides have length 1."""
    asked, count = to_device(queries, device), min(count, len(stored) - len(left_out))
    size = max(_NUMBERS_AT_ONCE // max(queries.shape), count)
    scores, rows = asked.new_empty(len(asked), 0), asked.new_empty(len(asked), 0, dtype=torch.int64)
    for start in range(0, len(stored), size):
        block = to_device(stored[start : start + size], device)
        order = DISTANCE_ORDERS.get(similarity)
        values = -torch.cdist(asked, block, order) if order else linear(asked, block)
        if len(within := left_out[(left_out >= start) & (left_out < start + size)]):
            values.index_fill_(1, to_device(within - start, device), -torch.inf)
        best, places = values.topk(min(count, len(block)))
        scores, rows = torch.cat([scores, best], 1), torch.cat([rows, places + start], 1)
        scores, kept = scores.topk(min(count, scores.size(1)))
        rows = rows.gather(1, kept)
    (found,), (numbers,) = to_host([scores]), to_host([rows])
    ranks = np.lexsort((numbers, -found))
    return np.take_along_axis(found, ranks, 1), np.take_along_axis(numbers, ranks, 1)
