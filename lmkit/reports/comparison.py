"""Lays out a comparison of settings: as a table, as data and as a picture."""

import math
import textwrap
from pathlib import Path
from typing import Any

from lmkit.experiments.comparison import SIGNIFICANT, Comparison, Setting
from lmkit.experiments.summary import TRAINING_LOSS, shown
from lmkit.io.option_names import key_of
from lmkit.io.writers.forms import csv_lines
from lmkit.reports.report import Report, as_markdown

_WIDTH = 80


def verdict(comparison: Comparison) -> str:
    """Whether the best setting is really ahead of the next."""
    if comparison.obstacle:
        return f"These settings cannot be ranked, as {comparison.obstacle}."
    if len(comparison.settings) < 2:
        return "There is only one setting." if comparison.settings else "No run has finished."
    best, second = comparison.settings[:2]
    if math.isclose(best.mean, second.mean):
        return f"{_label(best)} and {_label(second)} are tied."
    lead = _figure(abs(best.mean - second.mean), comparison)
    gap = f"{_label(best)} leads {_label(second)} by {lead}"
    if (chance := comparison.p_value) is None:
        return f"{gap}, but one seed cannot show whether that is chance. Add --sweep seed=1,2,3."
    test = f"p = {chance:.2g} by Welch's t-test"
    if chance < SIGNIFICANT:
        return f"{gap}. It is really ahead: the seeds' variation does not explain that ({test})."
    return f"{gap}. It is not clearly ahead: the seeds' variation could explain that ({test})."


def as_data(comparison: Comparison, errors: dict[Path, str]) -> dict[str, Any]:
    chance, best = comparison.p_value, comparison.best_run
    settings = [
        {
            "options": each.options,
            "runs": [str(run.path) for run in each.runs],
            "scores": each.scores,
            "mean": each.mean,
            "std": each.std,
        }
        for each in comparison.settings
    ]
    return {
        "metric": comparison.metric,
        "settings": settings,
        "p_value": chance,
        "is_ahead": None if chance is None else chance < SIGNIFICANT,
        "verdict": verdict(comparison),
        "best_run": best and str(best),
        "failed": {str(path): error for path, error in errors.items()},
        "left_out": {str(x): why for x, why in comparison.left_out.items() if x not in errors},
    }


def notes(comparison: Comparison, errors: dict[Path, str]) -> list[str]:
    """The sentences under the table."""
    data = as_data(comparison, errors)
    lines = [data["verdict"]]
    if data["best_run"] and sum(len(each.runs) for each in comparison.settings) > 1:
        lines.append(f"The best single run is {data['best_run']}.")
    lines += [f"{path} has failed: {error}" for path, error in data["failed"].items()]
    return lines + [f"{path} is left out, as {why}." for path, why in data["left_out"].items()]


def show_as_text(report: Report, comparison: Comparison, errors: dict[Path, str]) -> None:
    is_validated = comparison.metric != TRAINING_LOSS
    report.heading(_title(comparison) + ", with no validation data" * (not is_validated))
    if comparison.settings:
        report.columns(_cells(comparison))
    report.add()
    for note in notes(comparison, errors):
        for line in textwrap.wrap(note, _WIDTH, break_long_words=False, break_on_hyphens=False):
            report.add(line)


def show_as_markdown(report: Report, comparison: Comparison, errors: dict[Path, str]) -> None:
    if comparison.settings:
        header, *rows = ([as_markdown(cell) for cell in row] for row in _cells(comparison))
        for row in (header, ["---"] * len(header), *rows):
            report.add(f"| {' | '.join(row)} |")
        report.add()
    report.add(as_markdown(" ".join([f"{_title(comparison)}.", *notes(comparison, errors)])))


def show_as_csv(report: Report, comparison: Comparison) -> None:
    rows: list[dict[str, Any]] = [
        {key_of(name): shown(value) for name, value in each.options.items()}
        | {"metric": comparison.metric, "mean": each.mean, "std": each.std, "runs": len(each.runs)}
        for each in comparison.settings
    ]
    for line in next(csv_lines([rows], is_file=False)):
        report.add(line)


def draw_settings(axes: Any, comparison: Comparison) -> None:
    """A point for each run, beside each setting's mean and standard deviation."""
    for row, each in enumerate(comparison.settings):
        own = {} if row else {"label": "a run"}, {} if row else {"label": "mean and deviation"}
        axes.plot(each.scores, [row + 0.15] * len(each.scores), ".", color="gray", **own[0])
        axes.errorbar(each.mean, row, xerr=each.std, fmt="o", color="C0", capsize=4, **own[1])
    labels = [_label(each).replace("$", r"\$") for each in comparison.settings]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=comparison.metric, ylim=(len(labels) - 0.3, -0.7))
    axes.grid(alpha=0.3)
    axes.legend()


def _title(comparison: Comparison) -> str:
    order = "" if comparison.obstacle else ", best first"
    return f"{comparison.metric} by setting{order}"


def _cells(comparison: Comparison) -> list[list[str]]:
    rows = [[*map(key_of, comparison.settings[0].options), "mean", "std", "runs", "each run"]]
    for each in comparison.settings:
        mean, std, *scores = (_figure(x, comparison) for x in (each.mean, each.std, *each.scores))
        rows.append(
            [*map(shown, each.options.values()), mean, std, str(len(scores)), " ".join(scores)]
        )
    return rows


def _label(setting: Setting) -> str:
    return ",".join(f"{key_of(name)}={shown(x)}" for name, x in setting.options.items()) or "all"


def _figure(value: float | None, comparison: Comparison) -> str:
    return "-" if value is None else f"{value:.{4 if comparison.metric.endswith('loss') else 2}f}"
