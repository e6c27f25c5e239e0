"""Reads sources with their targets, from parallel files or from tables."""

from collections.abc import Iterable, Iterator
from itertools import chain

from lmkit.text.inputs import Inputs, read_parallel
from lmkit.text.tables import Columns, read_table

_SOURCES = (
    "source",
    "src",
    "article",
    "document",
    "input",
    "question",
    "prompt",
    "dialogue",
    "text",
)
_TARGETS = ("target", "tgt", "highlights", "summary", "output", "answer", "response", "completion")


def read_pairs(inputs: Inputs) -> Iterator[tuple[str, str]]:
    options = inputs.options
    roles = [
        Columns.one("--source-column", options.source_column, *_SOURCES),
        Columns.one("--target-column", options.target_column, *_TARGETS),
    ]
    rows: Iterable[Iterable[str]] = chain(
        *(read_parallel(list(paths), options.encoding) for paths in inputs.parallel),
        *(read_table(path, roles, options) for path in inputs.files),
    )
    for source, target in rows:
        if source.strip() and target.strip():
            inputs.counts["pairs"] += 1
            yield source.strip(), target.strip()
        else:
            inputs.counts["dropped for an empty side"] += 1
