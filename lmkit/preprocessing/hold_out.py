"""Takes a validation set out of the training files, with no text on both sides."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.io.readers.column_names import folded
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import require_rereadable
from lmkit.options import option
from lmkit.tasks.schema import CorpusSchema, Schema

Reader = Callable[[Inputs], Iterable[Any]]
"""Yields records, and counts what it has read in its argument."""


@dataclass(frozen=True)
class HoldOutOptions:
    """Input files"""

    valid_fraction: float | None = option(
        None,
        "With no --valid: validate on this share of --train, by label, or of a corpus' documents.",
        minimum=1e-9,
        maximum=0.5,
    )
    clean: bool = option(
        False,
        "Drop training pairs that are repeated, copied or of very unequal length, and count "
        "the held-out sentences that are in the training data.",
    )


class _Row(NamedTuple):
    """An example, or a whole document of a corpus."""

    keys: tuple[Hashable, ...]
    """Rows that share one stay on the same side. A row with none is never held out."""
    labels: tuple[str, ...] = ()
    records: int = 1


def _key(text: str) -> int:
    return hash(" ".join(folded(text).split()))


def _documents(paragraphs: Iterable[tuple[str, bool]]) -> list[_Row]:
    rows: list[_Row] = []
    for text, opens in paragraphs:
        before = _Row((), records=0) if opens else rows.pop()
        rows.append(_Row((hash((*before.keys, _key(text))),), records=before.records + 1))
    return rows


def _examples(records: Iterable[Any], schema: Schema, fraction: float) -> list[_Row]:
    rows, documents = [], [0]
    for record in records:
        rows.append(_Row(tuple(map(_key, schema.shared_texts(record))), schema.labels_of(record)))
        documents.append(documents[-1] + schema.can_start_window(record))
    # Each file opens a document, so a few of them do not show that the data marks any.
    if 2 / fraction <= documents[-1] < len(rows):
        rows = [
            x._replace(keys=(str(n), *x.keys)) for x, n in zip(rows, documents[1:], strict=True)
        ]
    return rows


def _groups(keys: list[tuple[Hashable, ...]]) -> list[list[int]]:
    """The rows that are tied to each other by their keys, directly or through other rows."""
    parents = list(range(len(keys)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first_with: dict[Hashable, int] = {}
    for row, own in enumerate(keys):
        for key in own:
            parents[root(row)] = root(first_with.setdefault(key, row))
    groups = defaultdict(list)
    for row in (row for row, own in enumerate(keys) if own):
        groups[root(row)].append(row)
    return list(groups.values())


def _held_out(rows: list[_Row], groups: list[list[int]], fraction: float) -> set[int]:
    """Choose the same share of each label's rows, as far as that leaves it one to train on."""
    left = Counter(label for row in rows for label in row.labels)
    order = [groups[n] for n in np.random.default_rng(0).permutation(len(groups))]
    by_rarest_label = defaultdict(list)
    for group in order:
        labels = (label for row in group for label in rows[row].labels)
        by_rarest_label[min(labels, key=left.__getitem__, default="")].append(group)
    held: set[int] = set()
    total = sum(map(len, groups))

    def take(candidates: list[list[int]], wanted: float) -> None:
        for group in candidates:
            if group[0] not in held and len(held) + len(group) <= min(wanted, total - 1):
                labels = Counter(label for row in group for label in rows[row].labels)
                if all(count < left[label] for label, count in labels.items()):
                    held.update(group)
                    left.subtract(labels)

    strata = sorted(by_rarest_label.values(), key=lambda each: sum(map(len, each)))
    sizes = [sum(map(len, each)) for each in strata]
    for stratum, size, seen in zip(strata, sizes, accumulate(sizes), strict=True):
        take(stratum, min(round(fraction * seen), len(held) + int(fraction * size) + 1))
    take(order, asked := round(fraction * total))
    if asked and not held:  # Each group is larger than the share.
        smallest = min(groups, key=len)
        take([smallest], total / 2)
    return held


def _chosen(rows: list[_Row], fraction: float) -> set[int]:
    held = _held_out(rows, _groups([row.keys for row in rows]), fraction)
    if 2 * len(held) >= round(fraction * len(rows)) or all(len(row.keys) < 2 for row in rows):
        return held
    # As when each query is paired with many of the same documents.
    progress.log.warning("shared texts tie nearly all rows together; dividing by the first text")
    return _held_out(rows, _groups([row.keys[:1] for row in rows]), fraction)


def split_readers(inputs: Inputs, schema: Schema, fraction: float) -> dict[str, Reader]:
    """A reader of the training records, and one of those that are held out for validation."""
    require_rereadable(inputs.paths, "--valid-fraction")
    # This reading says what there is to say about the files.
    if isinstance(schema, CorpusSchema):
        rows, unit = _documents(schema.read(inputs)), "documents"
        # One document has many examples, so even one is worth validating on.
        fraction = max(fraction, 1 / max(len(rows), 2))
    else:
        rows, unit = _examples(schema.read(inputs), schema, fraction), "examples"
    if not (held := _chosen(rows, fraction)):
        advice = "Raise it, or give --valid"
        if unit == "documents":
            advice = "Put blank lines between documents, or pass --layout documents for one a line"
        raise LmkitError(
            f"--valid-fraction {fraction} can hold out nothing, since {inputs} has too few "
            f"distinct {unit} ({len(rows):,} in all). {advice}"
        )
    progress.log.info("read %s", ", ".join(f"{n:,} {name}" for name, n in inputs.counts.items()))

    def records(wanted: bool, own: Inputs) -> Iterator[Any]:
        own.counts[unit] = len(held) if wanted else len(rows) - len(held)
        own.layouts.update(inputs.layouts)
        read = schema.read(inputs.with_new_counts())
        for number in chain.from_iterable([n] * row.records for n, row in enumerate(rows)):
            with progress.quiet():
                record = next(read)
            if (number in held) == wanted:
                yield record

    return {"train": partial(records, False), "valid": partial(records, True)}
