"""The sizes of a data set's examples, and their order in an epoch.

Those of a large set are computed as they are asked for, so that no worker holds them all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

HELD_IN_MEMORY = 1 << 20
_SAMPLED_RUNS, _RUN, _ROUNDS = 16, 4096, 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

Sizes: TypeAlias = Any
"""An array, or `ComputedSizes`."""


@dataclass(frozen=True, eq=False)
class Computed:
    """A lazy array: `at` gives the values at some of its `count` places."""

    count: int
    at: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, places: slice | np.ndarray) -> np.ndarray:
        if isinstance(places, slice):
            return self.at(np.arange(*places.indices(self.count)))
        return self.at(places)


@dataclass(frozen=True, eq=False)
class ComputedSizes(Computed):
    """The sizes of a large data set's examples, as a lazy array."""

    longest: int
    """No example is longer."""

    @cached_property
    def sample(self) -> np.ndarray:
        """Some sizes, from a few stretches that are quick to read, in a random order."""
        starts = np.linspace(0, max(self.count - _RUN, 0), _SAMPLED_RUNS, dtype=np.int64)
        sizes = np.concatenate([self[start : start + _RUN] for start in starts.tolist()])
        return np.random.default_rng(0).permutation(sizes)

    def max(self) -> int:
        return self.longest

    def mean(self) -> float:
        return float(self.sample.mean())

    def order(self, seed: int, epoch: int) -> Computed:
        return Computed(self.count, lambda places: permuted(places, self.count, seed, epoch))


def sizes_of(count: int, at: Callable[[np.ndarray], np.ndarray], longest: int) -> Sizes:
    return ComputedSizes(count, at, longest) if count > HELD_IN_MEMORY else at(np.arange(count))


def tokens_in(sizes: Sizes, indices: np.ndarray) -> int:
    return int(sizes[indices].sum())


def order_of(sizes: Sizes, seed: int, epoch: int) -> np.ndarray | Computed:
    if isinstance(sizes, ComputedSizes):
        return sizes.order(seed, epoch)
    # The last entry keeps this generator apart from those of the epoch's examples.
    return np.random.default_rng([seed, epoch, 0, 1]).permutation(len(sizes))


def derangement(count: int) -> np.ndarray:
    """A fixed random order in which nothing keeps its place, unless it is alone."""
    cycle = np.random.default_rng(0).permutation(count)
    return np.roll(cycle, 1)[cycle.argsort()]


def permuted(places: np.ndarray, count: int, seed: int, epochs: int | np.ndarray) -> np.ndarray:
    """What stands at these places in a random order of `count` numbers, which is never written out.

    A Feistel network permutes the next power of four. What lands beyond `count` goes through again.
    """
    half = np.uint64(max((count - 1).bit_length() + 1, 2) // 2)
    mask, numbers = np.uint64((1 << int(half)) - 1), places.astype(np.uint64)
    keys = _hashed(_hashed(np.full_like(numbers, seed)) + np.asarray(epochs, np.uint64))
    rest = np.arange(len(numbers))
    while len(rest):
        high, low, key = numbers[rest] >> half, numbers[rest] & mask, keys[rest]
        for _ in range(_ROUNDS):
            key = _hashed(key)
            high, low = low, high ^ (_hashed(low + key) & mask)
        numbers[rest] = high << half | low
        rest = rest[numbers[rest] >= count]
    return numbers.astype(np.int64)


def _hashed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step."""
    x = x + _GOLDEN
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
