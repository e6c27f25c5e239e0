"""Positions other than a learned table: sinusoids, rotations, and a bias for each distance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lmkit.nn.packed import PackedTokens
from lmkit.runtime.devices import constant


class Sinusoids(nn.Module):
    """All the sines, then all the cosines. The slowest turns by 10,000 ** -`span` a position."""

    def __init__(self, width: int, span: float = 1.0) -> None:
        super().__init__()
        self.width, self.span = width, span

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * constant(_sine_rates, positions.device, self.width, self.span)
        return torch.cat([angles.sin(), angles.cos()], 1)[:, : self.width]


def _sine_rates(width: int, span: float) -> Tensor:
    return torch.logspace(0, -span, (width + 1) // 2, base=10000)


class Rotations(nn.Module):
    """Rotary positions (Su et al., 2021): for each base, the turn that `rotated_qkv` takes."""

    def __init__(self, head_width: int, *bases: float) -> None:
        super().__init__()
        self.head_width, self.bases = head_width, bases

    def forward(self, tokens: PackedTokens) -> Tensor:
        rates = constant(_turning_rates, tokens.ids.device, self.head_width, self.bases)
        angles = tokens.positions[:, None] * rates[:, None]
        return torch.stack([angles.cos(), angles.sin()], 1).tile(2)


def _turning_rates(head_width: int, bases: tuple[float, ...]) -> Tensor:
    exponents = torch.arange(0, head_width, 2) / head_width
    return torch.stack([1 / base**exponents for base in bases])


class BucketedDistances(nn.Embedding):
    """T5's learned number for each head and distance. Far distances share ever wider buckets."""

    def __init__(self, buckets: int, heads: int, reach: int, two_sided: bool) -> None:
        super().__init__(buckets, heads)
        self.reach, self.two_sided = reach, two_sided

    def forward(self, tokens: PackedTokens) -> "DistanceBias":  # type: ignore[override]
        settings = (self.num_embeddings, self.reach, self.two_sided)
        rows = constant(_buckets, self.weight.device, *settings)
        return DistanceBias(self.weight.T.index_select(1, rows))


def _buckets(buckets: int, reach: int, two_sided: bool) -> Tensor:
    distances = torch.arange(-reach, reach + 1)
    if two_sided:
        buckets, sizes = buckets // 2, distances.abs()
    else:
        sizes = distances.neg().clamp(min=0)
    exact = buckets // 2
    growth = (sizes.clamp(min=exact) / exact).log() / math.log(reach / exact)
    shared = (exact + (growth * (buckets - exact)).long()).clamp(max=buckets - 1)
    return sizes.where(sizes < exact, shared) + buckets * (distances > 0) * two_sided


@dataclass(frozen=True, eq=False)
class DistanceBias:
    """A bias on attention that needs neither the queries nor the keys."""

    table: Tensor

    def at(self, distances: Tensor) -> Tensor:
        return at_distances(self.table, distances)

    def __call__(self, query: Tensor, key: Tensor, distances: Tensor) -> Tensor:
        return self.at(distances)


def at_distances(table: Tensor, distances: Tensor) -> Tensor:
    """Looks up (sequences, 1, queries, keys) in rows that have the distance 0 in their middle."""
    reach = table.size(1) // 2
    places = distances.clamp(-reach, reach).add_(reach)[:, 0]
    return table.index_select(1, places.flatten()).unflatten(1, places.shape).transpose(0, 1)
