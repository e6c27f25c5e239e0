"""Several corpora as one, each with its fraction of the tokens."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lmkit.data.examples import Example, Examples, LazyRandom
from lmkit.data.sizes import Computed, ComputedSizes, permuted
from lmkit.data.store import Columns, DataFolder
from lmkit.errors import LmkitError

_CYCLE, _SAMPLED = 1 << 16, 4096


def parse_mixture(name: str) -> dict[str, float] | None:
    """For `A:0.7,B:0.3`, each folder's fraction. None for a name that is one folder's."""
    if Path(name).exists() or not re.search(r",|:[^/\\]*$", name):
        return None
    weights: dict[str, float] = {}
    for part in map(str.strip, name.split(",")):
        folder, _, text = part.rpartition(":")
        weight = float(text) if re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e-?\d+)?", text) else 0
        if not (folder and 0 < weight < math.inf) or folder in weights:
            raise LmkitError(
                f"{name} is no data folder, and cannot be a mixture because of {part!r}; "
                "give each folder once, with a weight above 0, as in books:0.7,news:0.3"
            )
        weights[folder] = weight
    return {folder: weight / sum(weights.values()) for folder, weight in weights.items()}


class Mixture(DataFolder):
    """Several weighted data folders as one. The first supplies the tokenizer and the like."""

    def __init__(self, weights: dict[str, float], opened: Callable[[str], DataFolder]) -> None:
        self.parts = {name: (weight, opened(name)) for name, weight in weights.items()}
        self._first, *others = folders = [folder for _, folder in self.parts.values()]
        for other in others:
            ours, theirs = ((x.task, x.tokenizer.fingerprints) for x in (self._first, other))
            if ours != theirs:
                raise LmkitError(
                    f"{self._first.path} and {other.path} differ in their tokenizer or task; "
                    f"run `lmkit preprocess` again with --tokenizer {self._first.path}"
                )
        vars(self).update(vars(self._first))
        self.splits = {name: entry for folder in folders for name, entry in folder.splits.items()}
        self.digests = {
            split: ",".join(
                f"{x.digests.get(split)}:{weight:.6g}" for weight, x in self.parts.values()
            )
            for split in self.splits
        }

    def open(self, split: str) -> Columns:
        holders = (folder for _, folder in self.parts.values() if split in folder.splits)
        return next(holders, self._first).open(split)


def mixed(sources: list[Examples], weights: list[float]) -> Examples:
    """The sources' examples, interleaved. An epoch has as many as the sources have together.

    Each source is read to its end, in an order of its own, before any of its examples comes again.
    An index counts on through all those passes, so that an example gets new noise in each.
    """
    starts = np.cumsum([0, *map(len, sources)])
    total = int(starts[-1])

    def sizes_at(indices: np.ndarray) -> np.ndarray:
        places, sizes = indices % total, np.zeros_like(indices)
        for source, start in zip(sources, starts, strict=False):
            own = (start <= places) & (places < start + len(source))
            sizes[own] = source.sizes[places[own] - start]
        return sizes

    def build(index: int, rng: LazyRandom) -> Example:
        number = int(starts.searchsorted(index % total, "right")) - 1
        return sources[number].build(index % total - int(starts[number]), rng)

    rates = np.array(weights) / [source.sizes.mean() for source in sources]
    turns = np.maximum(np.round(_CYCLE * rates / rates.sum()).astype(int), 1)
    longest = max(int(source.sizes.max()) for source in sources)
    return Examples(_MixedSizes(total, sizes_at, longest, starts, turns), build, sources[0].sparse)


@dataclass(frozen=True, eq=False)
class _MixedSizes(ComputedSizes):
    starts: np.ndarray
    turns: np.ndarray
    """How many examples each source gives in one cycle."""

    @cached_property
    def _cycle(self) -> tuple[np.ndarray, np.ndarray]:
        """Whose turn each place is, and which of its turns. A source's turns are evenly spread."""
        owners = np.repeat(np.arange(len(self.turns)), self.turns)
        ranks = np.concatenate(list(map(np.arange, self.turns)))
        order = np.argsort((ranks + 0.5) / self.turns[owners], kind="stable")
        return owners[order], ranks[order]

    @cached_property
    def sample(self) -> np.ndarray:
        return self[self.order(0, 1)[:_SAMPLED]]

    def order(self, seed: int, epoch: int) -> Computed:
        def at(places: np.ndarray) -> np.ndarray:
            cycles, within = np.divmod((epoch - 1) * self.count + places, self.turns.sum())
            owners, ranks = (each[within] for each in self._cycle)
            indices = np.zeros_like(places)
            for number in np.unique(owners).tolist():
                own, (start, end) = owners == number, self.starts[number : number + 2].tolist()
                drawn = cycles[own] * self.turns[number] + ranks[own]
                passes, place = np.divmod(drawn, end - start)
                shuffled = permuted(place, end - start, seed, passes * len(self.turns) + number)
                indices[own] = passes * self.count + start + shuffled
            return indices

        return Computed(self.count, at)
