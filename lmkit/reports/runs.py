"""What `inspect` shows of a run, of several runs, or of a sweep."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lmkit.checkpoints.model_folder import CONFIG
from lmkit.checkpoints.sweep_record import SweepRecord
from lmkit.errors import LmkitError, unknown
from lmkit.experiments.comparison import compare
from lmkit.experiments.summary import RunSummary
from lmkit.io.files import read_json
from lmkit.options import option
from lmkit.progress import log
from lmkit.reports import comparison as tables
from lmkit.reports import provenance
from lmkit.reports.curves import draw_curves, draw_in_text, read_curves
from lmkit.reports.pictures import draw_picture
from lmkit.reports.report import Report
from lmkit.training.run_folder import METRICS, RunFolder
from lmkit.training.status import describe_status

Panels = list[Callable[[Any], None]]


@dataclass(frozen=True)
class RunOptions:
    """Runs and sweeps"""

    figure: str | None = option(
        None,
        "The figure in metrics.jsonl to draw and to compare. "
        "Default: the loss for curves, and for settings the one that chose the best checkpoints.",
    )
    format: Literal["text", "json", "csv", "markdown"] = option(
        "text", "The last two give only the table of settings."
    )
    plot: str | None = option(None, "Also draw into this file, such as loss.png.", path="file")
    overwrite: bool = option(False, "Replace an existing --plot that lmkit did not draw.")


def holds_runs(path: Path) -> bool:
    return bool(SweepRecord.of(path)) or RunFolder(path).is_run()


def show_runs(report: Report, paths: list[Path], options: RunOptions) -> None:
    """A sweep stands for its trials. They are too many for curves, unless they are named."""
    sweeps = {path: record for path in paths if (record := SweepRecord.of(path))}
    trials = {path / name: x for path in sweeps for name, x in sweeps[path].trials.items()}
    errors = {path / name: x for path in sweeps for name, x in sweeps[path].errors.items()}
    named = [path for path in paths if path not in sweeps]
    runs = [RunSummary.of(path) for path in dict.fromkeys([*trials, *named])]

    # A figure of training alone, such as the rate, has curves but no place in a table.
    figure = options.figure if any(options.figure in run.figures for run in runs) else None
    if sweeps and options.figure and not figure:
        raise unknown(
            "--figure", options.figure, dict.fromkeys(x for run in runs for x in run.figures)
        )
    comparison = compare(runs, figure, (name for values in trials.values() for name in values))
    report.data = tables.as_data(comparison, errors)

    text = report if options.format == "text" else Report()
    for run in runs:
        if run.path not in errors and (status := describe_status(RunFolder(run.path))):
            text.add(f"{run.path}: {status}")
    panels = [] if sweeps else _show_curves(text, named, options.figure or "loss")
    if len(runs) == 1 and not sweeps:
        lineage = _lineage(runs[0].path)
        provenance.show_run(text, runs[0])
        provenance.show_lineage(text, lineage)
        report.data |= {"options": runs[0].options, "sessions": runs[0].sessions}
        report.data |= {"origins": provenance.origins(runs[0]), "lineage": lineage}
    else:
        if not sweeps:
            provenance.show_differences(text, runs)
            report.data["differences"] = provenance.differences(runs)
        tables.show_as_text(text, comparison, errors)
        panels += [partial(tables.draw_settings, comparison=comparison)] * bool(comparison.settings)

    if options.format == "markdown":
        tables.show_as_markdown(report, comparison, errors)
    elif options.format == "csv":
        tables.show_as_csv(report, comparison)
        for note in tables.notes(comparison, errors):
            log.info(note)
    if options.plot and not panels:
        raise LmkitError("--plot has nothing to draw yet")
    if options.plot:
        draw_picture(Path(options.plot), panels, options.overwrite)
        log.info("wrote %s", options.plot)


def _show_curves(report: Report, runs: list[Path], figure: str) -> Panels:
    logged = [x for x in runs if (x / METRICS).is_file() and (x / METRICS).stat().st_size]
    if not logged:
        return []
    draw_in_text(report, curves := read_curves(logged, figure), figure)
    return [partial(draw_curves, curves=curves, figure=figure)]


def _lineage(run: Path) -> list[dict[str, Any]]:
    """Without loading the model, which may need a plug-in."""
    with suppress(LmkitError, KeyError):
        return read_json(RunFolder(run).last / CONFIG)["purpose"]["lineage"]
    return []
