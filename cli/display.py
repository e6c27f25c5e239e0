"""The terminal's display: logs and progress on standard error, results on standard output.

Users' text is never taken for markup.
"""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from lmkit import progress
from lmkit.progress import log, spelled_out

errors = Console(stderr=True, soft_wrap=True, highlight=False)
_SECONDS_BEFORE_A_BAR = 0.5
_CONFUSIONS_SHOWN = 10
_CURVE_COLOURS = ("blue", "red", "green", "magenta", "cyan", "yellow")


def say(message: str, label: str = "", style: str = "") -> None:
    errors.print(Text.assemble((f"{label}: " if label else "", style), spelled_out(message)))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "note" if record.levelno >= logging.WARNING else "", "yellow")


@contextmanager
def _bar(title: str, total: int | None, done: int) -> Iterator[progress.Report]:
    known = [BarColumn(None), MofNCompleteColumn(), TimeRemainingColumn()]
    unknown = [SpinnerColumn(), TextColumn("{task.completed:,}"), TimeElapsedColumn()]
    *amount, clock = known if total else unknown
    bar = Progress(
        TextColumn(title, markup=False),
        *amount,
        TextColumn("{task.fields[note]}"),
        clock,
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not errors.is_terminal,
        refresh_per_second=4,
        speed_estimate_period=600,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    # Quick work shows no bar, and results that are on their way through a pipe get there first.
    delay = threading.Timer(_SECONDS_BEFORE_A_BAR, bar.start)
    if errors.is_terminal:
        delay.start()
    try:
        yield lambda completed, note: bar.update(task, completed=completed, note=note)
    finally:
        delay.cancel()
        if delay.is_alive():
            delay.join()
        if bar.live.is_started:
            bar.stop()


def install() -> None:
    """Show lmkit's log and progress bars on standard error."""
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    progress.show_with(_bar)


def show_scores(scores: dict[str, Any]) -> None:
    single = {name: x for name, x in scores.items() if not isinstance(x, dict | list)}
    width = max(map(len, single))
    for name, value in single.items():
        digits = 4 if name.endswith(("loss", "p_value")) else 2
        print(f"{name:<{width}}  {_cell(value, digits)}{' nats' if name.endswith('loss') else ''}")
    _show_table([{"class": name} | row for name, row in scores.get("classes", {}).items()])
    _show_table(scores.get("confusion", [])[:_CONFUSIONS_SHOWN])
    _show_table(scores.get("errors", []))
    _show_table(scores.get("lines", []))


def show_plan(plan: Any, as_json: bool) -> None:
    """Under torchrun, only the first worker has one."""
    if plan:
        print(json.dumps(vars(plan), ensure_ascii=False) if as_json else spelled_out(str(plan)))


def _show_table(rows: list[dict[str, Any]]) -> None:
    if rows:
        table = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
        *widths, _ = (max(map(cell_len, column)) for column in zip(*table, strict=True))
        print()
        for *cells, last in table:
            print(*map(set_cell_size, cells, widths), last, sep="  ")


def _cell(value: Any, digits: int = 2) -> str:
    if isinstance(value, dict):
        return " | ".join(map(_cell, value.values()))
    if isinstance(value, float):
        return f"{value:.{digits}f}"
    text = "-" if value is None else str(value)
    return spelled_out(text).replace("\n", "\\n").replace("\t", "\\t")


def show_report(lines: list[list[tuple[str, str]]]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    for line in lines:
        console.print(Text.assemble(*((spelled_out(text), _style(role)) for text, role in line)))


def _style(role: str) -> str:
    if role.startswith("curve"):
        return _CURVE_COLOURS[int(role.removeprefix("curve")) % len(_CURVE_COLOURS)]
    return {"heading": "bold", "noise": "bold red", "target": "green"}.get(role, "")
