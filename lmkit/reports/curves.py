"""Draws runs' learning curves, in the terminal and as a picture."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import uniplot

from lmkit.errors import LmkitError, unknown
from lmkit.io.readers.lines import read_lines
from lmkit.reports.report import Report
from lmkit.training.run_folder import METRICS

_MARKS = "·o+x*#%@"
_MARGIN, _ROWS = 12, 17


@dataclass(frozen=True)
class Curve:
    """One figure of one run and split, by update."""

    name: str
    updates: np.ndarray
    values: np.ndarray


def read_curves(runs: list[Path], figure: str) -> list[Curve]:
    curves = []
    known: dict[str, None] = {}
    for run in runs:
        lines = _read_metrics(run / METRICS)
        known |= {name: None for line in lines for name in line if name != "split"}
        for split in ("train", "valid"):
            points = [
                (line["update"], line[figure])
                for line in lines
                if line.get("split") == split and isinstance(line.get(figure), int | float)
            ]
            if points:
                curves.append(Curve(f"{run} {split}", *np.array(points).T))
    if not curves:
        raise unknown("--figure", figure, known)
    return curves


def _read_metrics(path: Path) -> list[dict]:
    lines = list(read_lines(path))
    # A run that is going on, or was killed, may have half of a last line.
    whole = lines if lines and lines[-1].endswith("}") else lines[:-1]
    try:
        return [json.loads(line) for line in whole]
    except ValueError as error:
        raise LmkitError(f"{path} is damaged: {error}") from error


def draw_in_text(report: Report, curves: list[Curve], figure: str) -> None:
    marks = [(_MARKS[n % len(_MARKS)], f"curve{n % len(_MARKS)}") for n in range(len(curves))]
    values = np.concatenate([curve.values for curve in curves])
    low, high = float(values.min()), float(values.max())
    low, high = (low, high) if low < high else (low - 1, high + 1)
    # The lowest and the highest value are in the middle of their rows.
    half_a_row = (high - low) / (_ROWS - 1) / 2
    plot = uniplot.plot_to_string(
        xs=[curve.updates for curve in curves],
        ys=[curve.values for curve in curves],
        height=_ROWS,
        y_min=low - half_a_row,
        y_max=high + half_a_row,
        y_labels=False,  # Its own are rounded, as from 5.5 to 6.
        lines=True,
        color=False,
        character_set="ascii",
        force_ascii_characters=[mark for mark, _ in marks],
        width=min(max(shutil.get_terminal_size().columns, 40), 120) - _MARGIN,
    )
    report.heading(f"{figure} by update")
    labels = dict(zip(range(1, _ROWS + 1, 4), np.linspace(high, low, 5), strict=True))
    for row, line in enumerate(plot.splitlines()):
        label = f" {labels[row]:.4g}" if row in labels else ""
        report.add(*((x, dict(marks).get(x, "")) for x in line.rstrip()), label)
    for curve, mark in zip(curves, marks, strict=True):
        last = f"{curve.values[-1]:.4g} at update {int(curve.updates[-1]):,}"
        report.add("  ", mark, f" {curve.name}: {last}")


def draw_curves(axes: Any, curves: list[Curve], figure: str) -> None:
    for curve in curves:
        marker = "o" if curve.name.endswith("valid") or len(curve.values) == 1 else ""
        axes.plot(curve.updates, curve.values, marker=marker, label=curve.name.replace("$", r"\$"))
    axes.set(xlabel="update", ylabel=f"{figure} (nats)" if figure.endswith("loss") else figure)
    axes.grid(alpha=0.3)
    axes.legend()
