"""Positions other than a learned table: sinusoids, rotations, and a bias for each distance."""

import math

import torch
from torch import Tensor, nn

from lmkit.kernels.devices import to_device
from lmkit.nn.packed import Packed


class Sinusoids(nn.Module):
    """All the sines, then all the cosines. The slowest turns by 10,000 ** -`span` a position."""

    def __init__(self, width: int, span: float = 1.0) -> None:
        super().__init__()
        self.width, self.span = width, span

    def forward(self, positions: Tensor) -> Tensor:
        rates = torch.logspace(0, -self.span, (self.width + 1) // 2, base=10000)
        angles = positions[:, None] * to_device(rates, positions.device)
        return torch.cat([angles.sin(), angles.cos()], 1)[:, : self.width]


class Rotations(nn.Module):
    """Rotary positions (Su et al., 2021): for each base, the turn that `rotated` takes."""

    def __init__(self, head_width: int, *bases: float) -> None:
        super().__init__()
        self.head_width, self.bases = head_width, bases

    def forward(self, tokens: Packed) -> Tensor:
        exponents = torch.arange(0, self.head_width, 2) / self.head_width
        rates = torch.stack([1 / base**exponents for base in self.bases])
        angles = tokens.positions[:, None] * to_device(rates, tokens.ids.device)[:, None]
        return torch.stack([angles.cos(), angles.sin()], 1).tile(2)


def rotated(x: Tensor, turn: Tensor) -> Tensor:
    """`x` is (rows, heads, head width). Each number pairs with the one half a head away."""
    cos, sin = turn[:, :, None]
    turned, half = x * cos, x.size(2) // 2
    turned[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    turned[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return turned.to(x.dtype)


class BucketedDistances(nn.Embedding):
    """T5's learned number for each head and distance. Far distances share ever wider buckets."""

    def __init__(self, buckets: int, heads: int, reach: int, two_sided: bool) -> None:
        super().__init__(buckets, heads)
        self.reach, self.two_sided = reach, two_sided

    def forward(self, tokens: Packed) -> Tensor:  # type: ignore[override]
        """The table that `at_distances` takes."""
        distances, buckets = torch.arange(-self.reach, self.reach + 1), self.num_embeddings
        if self.two_sided:
            buckets, sizes = buckets // 2, distances.abs()
        else:
            sizes = distances.neg().clamp(min=0)
        exact = buckets // 2
        growth = (sizes.clamp(min=exact) / exact).log() / math.log(self.reach / exact)
        shared = (exact + (growth * (buckets - exact)).long()).clamp(max=buckets - 1)
        rows = sizes.where(sizes < exact, shared) + buckets * (distances > 0) * self.two_sided
        return self.weight.T.index_select(1, to_device(rows, self.weight.device))


def at_distances(table: Tensor, distances: Tensor) -> Tensor:
    """Looks up (sequences, 1, queries, keys) in rows that have the distance 0 in their middle."""
    reach = table.size(1) // 2
    places = distances.clamp(-reach, reach).add_(reach)[:, 0]
    return table.index_select(1, places.flatten()).unflatten(1, places.shape).transpose(0, 1)
