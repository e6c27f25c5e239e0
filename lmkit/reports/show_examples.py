"""Spells out an example token by token, as the model receives it."""

import numpy as np

from lmkit.data.examples import NO_TARGET, Example, Sequence
from lmkit.models.bundle import Bundle
from lmkit.nn.packed import NEVER_A_KEY
from lmkit.reports.report import Report, Span


def show_example(report: Report, example: Example, bundle: Bundle) -> None:
    for sequence in example.sequences:
        _show_sequence(report, sequence, bundle)
    if example.label is not None:
        names = bundle.metadata.labels
        named = names and isinstance(example.label, int)
        report.add("  label    ", (str(names[example.label] if named else example.label), "target"))


def _show_sequence(report: Report, sequence: Sequence, bundle: Bundle) -> None:
    mask = bundle.tokenizer.ids.get("mask", -1)

    def spelled(ids: np.ndarray, marked: np.ndarray, role: str) -> list[Span]:
        tokenizer = bundle.tokenizer.for_sources if ids is sequence.source else bundle.tokenizer
        pieces = zip(tokenizer.pieces(ids), marked, strict=True)
        return [span for piece, mark in pieces for span in ((" ", ""), (piece, role * bool(mark)))]

    ids, targets = sequence.ids, sequence.targets
    asked = np.zeros(len(ids), bool) if targets is None else targets != NO_TARGET
    masked = np.ones(len(ids), bool) if sequence.masked is None else sequence.masked
    noised = ids == mask
    if (source := sequence.source) is not None:
        report.add("  encoder ", *spelled(source, source == mask, "noise"))
    elif sequence.masked is not None:
        noised |= asked
    if sequence.ranks is not None and sequence.positions is not None:
        # The positions that two-stream attention asks for.
        queried = sequence.positions[sequence.ranks[1] == NEVER_A_KEY]
        noised |= np.isin(np.arange(len(ids)), queried)
    report.add("  input   " if source is None else "  decoder ", *spelled(ids, noised, "noise"))
    if sequence.ranks is not None:
        report.add("  ranks    ", " ".join(map(str, sequence.ranks[0])))
    if targets is not None:
        report.add("  targets ", *spelled(targets[asked], masked[asked], "target"))
