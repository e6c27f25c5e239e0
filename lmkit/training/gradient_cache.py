"""A joint loss over micro-batches and workers, with cached gradients (Gao et al., 2021).

A first pass keeps only each example's readout. The loss over all of those gives each one's
gradient, which a second pass takes back through the model, one micro-batch at a time.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lmkit.criteria.base import JointCriterion
from lmkit.runtime.distributed import Workers

_ROWS_AT_ONCE = 1024
"""The scores of so many examples against all the others are held together."""


@dataclass(frozen=True)
class Readouts:
    """Those of some examples, with their labels."""

    outputs: Tensor
    labels: Tensor
    """A row for each example."""


def gathered(own: dict[int, Readouts], workers: Workers) -> tuple[Readouts, dict[int, slice]]:
    """All workers' micro-batches, in the order of their numbers, and the rows that each has."""
    if workers.world_size > 1:
        on_host = {n: Readouts(x.outputs.cpu(), x.labels.cpu()) for n, x in own.items()}
        own = {n: x for each in workers.all_gather(on_host) for n, x in each.items()}
    numbers, device = sorted(own), workers.placement.device
    outputs = torch.cat([own[n].outputs for n in numbers]).to(device)
    labels = torch.cat([own[n].labels for n in numbers]).to(device)
    ends = np.cumsum([len(own[n].outputs) for n in numbers]).tolist()
    rows = {n: slice(end - len(own[n].outputs), end) for n, end in zip(numbers, ends, strict=True)}
    return Readouts(outputs, labels), rows


def loss_and_gradient(
    criterion: JointCriterion, every: Readouts, scales: dict[str, float]
) -> tuple[dict[str, Tensor], Tensor]:
    """Each term's sum over all the examples, and the scaled loss's gradient for each readout."""
    outputs, sums = every.outputs.detach().requires_grad_(), dict[str, Tensor]()
    for start in range(0, len(outputs), _ROWS_AT_ONCE):
        terms = criterion.of_rows(outputs, every.labels, slice(start, start + _ROWS_AT_ONCE))
        torch.stack([scales[name] * terms[name] for name in scales]).sum().backward()
        sums = {name: sums.get(name, 0) + total.detach() for name, total in terms.items()}
    assert outputs.grad is not None
    return sums, outputs.grad
