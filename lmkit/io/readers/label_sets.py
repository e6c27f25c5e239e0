"""Reads multi-label data: rows that have any number of labels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from lmkit.io.readers.column_names import any_one_of
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.labelled import label_role, text_role
from lmkit.io.readers.labels import check_labels, labels_in
from lmkit.io.readers.tables import Table


def read_label_sets(
    inputs: Inputs, with_texts: bool, is_gold: bool = True
) -> Iterator[tuple[str, tuple[str, ...], list[str]]]:
    """Yield each row's location, its texts and its labels. An empty cell has none."""
    role, seen = label_role(inputs, optional=inputs.answers == "optional"), Counter[str]()
    usual = role.usual if with_texts else (("labels",), *role.usual)
    usual += any_one_of("tags categories topics")
    role = replace(role, usual=usual, may_be_absent=True, asks="labels" if is_gold else None)
    separator, has_several = inputs.options.label_separator or ",", False
    for path in inputs.files:
        table = Table(path, inputs)
        roles = [role, text_role(inputs)] if with_texts else [role]
        for where, (cells, *texts) in table.read(*roles):
            labels = labels_in(cells[0], where, separator) if cells else []
            seen.update(labels)
            has_several |= len(labels) > 1
            yield where, tuple(cell.strip() for cell in chain(*texts)), labels
    if is_gold:
        check_labels(seen, inputs, several=True, were_split=has_several)
