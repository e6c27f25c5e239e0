"""Takes a validation set out of the training files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.options import option
from lmkit.readers.inputs import Inputs
from lmkit.readers.lines import require_rereadable
from lmkit.tasks.schema import Schema


@dataclass(frozen=True)
class HoldOutOptions:
    """Input files"""

    valid_fraction: float | None = option(
        None,
        "With no --valid: validate on this share of --train, by label.",
        minimum=1e-9,
        maximum=0.5,
    )


def held_out(groups: list[str], fraction: float) -> set[int]:
    """The same share of each group, as far as that leaves it an example to train on."""
    members, rng = defaultdict(list), np.random.default_rng(0)
    for number, group in enumerate(groups):
        members[group].append(number)
    held: set[int] = set()
    seen = 0
    for _, numbers in sorted(members.items(), key=lambda item: len(item[1])):
        seen += len(numbers)
        count = min(
            round(fraction * seen) - len(held), len(numbers) - 1, int(fraction * len(numbers)) + 1
        )
        held.update(rng.choice(numbers, max(count, 0), replace=False).tolist())
    return held


def divided(
    inputs: Inputs, schema: Schema, fraction: float
) -> Iterator[tuple[str, Inputs, Callable[[], Iterator[Any]]]]:
    """Each split's name, its tallies and what reads its records."""
    require_rereadable(inputs.paths, "--valid-fraction")
    # This reading says what there is to say about the files.
    groups = [schema.group_of(record) for record in schema.read(inputs)]
    if not (held := held_out(groups, fraction)):
        raise LmkitError(f"--valid-fraction {fraction} of {len(groups):,} examples is none")
    progress.log.info("read %s", ", ".join(f"{n:,} {name}" for name, n in inputs.counts.items()))

    def records(wanted: bool) -> Iterator[Any]:
        read = schema.read(replace(inputs, counts=Counter()))
        for number in range(len(groups)):
            with progress.quiet():
                record = next(read)
            if (number in held) == wanted:
                yield record

    for split, count in (("train", len(groups) - len(held)), ("valid", len(held))):
        yield (
            split,
            replace(inputs, counts=Counter(examples=count)),
            partial(records, split == "valid"),
        )
