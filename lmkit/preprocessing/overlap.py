"""Counts the held-out sentences that the training data has too, for --clean."""

from collections import Counter
from collections.abc import Iterator

from lmkit import progress
from lmkit.io.readers.column_names import folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import require_rereadable
from lmkit.io.readers.pairs import read_pairs


def report_overlap(splits: dict[str, Inputs]) -> None:
    """A pair counts if a training pair has its source, whatever the case and the spaces."""
    held = {name: inputs for name, inputs in splits.items() if name != "train"}
    if not held or "train" not in splits:
        return
    require_rereadable((path for inputs in splits.values() for path in inputs.paths), "--clean")
    with progress.quiet():
        sources = {name: Counter(_sources(inputs)) for name, inputs in held.items()}
        wanted = set().union(*sources.values())
        shared = wanted.intersection(_sources(splits["train"]))
    for name, counts in sources.items():
        found = sum(counts[source] for source in shared)
        say = progress.log.warning if found else progress.log.info
        say(f"{found:,} of {counts.total():,} {name} sentences are in the training data")


def _sources(inputs: Inputs) -> Iterator[str]:
    pairs = read_pairs(inputs.with_new_counts())
    return (" ".join(folded(pair.source).split()) for pair in pairs)
