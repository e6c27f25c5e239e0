"""Which tokens occur together, as sparse matrices. New token vectors start from them."""

import numpy as np
import torch
from torch import Tensor

from lmkit.data.store import Ragged

_ITERATIONS = 5
_MOST_PAIRS, _MOST_LINKS = 200_000, 10_000_000
_DIAGONAL_PULL = 2.0


def neighbour_information(tokens: np.ndarray, size: int) -> Tensor:
    """Each token's mutual information with each that follows it, and then each that it follows."""
    counts = np.bincount(tokens)
    bigrams, together = np.unique(tokens[:-1] * size + tokens[1:], return_counts=True)
    first, second = np.divmod(bigrams, size)
    information = np.log1p(together * len(tokens) / counts[first] / counts[second])
    indices = np.hstack([[first, second], [second, first + size]])
    return _sparse_matrix(indices, np.tile(information, 2), (size, 2 * size))


def alignment_counts(sources: Ragged, targets: Ragged, shape: tuple[int, int]) -> Tensor:
    """How often each source token is aligned with each target token.

    The alignment is IBM Model 1's, with a pull to the diagonal.
    """
    sources, targets = _sample(sources, targets)
    source_places, target_places, closeness = _links(sources, targets)
    cells = sources.values[source_places] * shape[1] + targets.values[target_places]
    cells, cell_of_link = np.unique(cells, return_inverse=True)
    rows, columns = np.divmod(cells, shape[1])
    counts: np.ndarray = np.ones(len(cells))
    for _ in range(_ITERATIONS):
        forward = _fractions(_fractions(counts, rows)[cell_of_link] * closeness, target_places)
        backward = _fractions(_fractions(counts, columns)[cell_of_link] * closeness, source_places)
        # A link counts where both directions agree, or rare words would collect all the others.
        counts = np.bincount(cell_of_link, forward * backward) + 1e-9
    return _sparse_matrix(np.stack([rows, columns]), counts, shape)


def _sparse_matrix(indices: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> Tensor:
    parts = torch.from_numpy(indices), torch.from_numpy(values).float()
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(*parts, shape).coalesce()


def _sample(sources: Ragged, targets: Ragged) -> tuple[Ragged, Ragged]:
    pairs = np.random.default_rng(0).choice(len(sources), min(len(sources), _MOST_PAIRS), False)
    pairs = pairs[np.cumsum(sources.lengths_at(pairs) * targets.lengths_at(pairs)) <= _MOST_LINKS]
    return sources.select(pairs), targets.select(pairs)


def _links(sources: Ragged, targets: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each source token and target token of one pair: their places, and how near they stand."""
    sizes = sources.lengths * targets.lengths
    pair = np.repeat(np.arange(len(sizes)), sizes)
    height, width = sources.lengths[pair], targets.lengths[pair]
    row, column = np.divmod(np.arange(len(pair)) - (sizes.cumsum() - sizes)[pair], width)
    closeness = np.exp(-_DIAGONAL_PULL * np.abs((row + 0.5) / height - (column + 0.5) / width))
    return sources.offsets[pair] + row, targets.offsets[pair] + column, closeness


def _fractions(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values / np.bincount(groups, values)[groups]
