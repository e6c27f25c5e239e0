"""Timing of whole processes, interleaved. Use an idle machine."""

import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

LMKIT = ("-m", "lmkit_cli")
# The peers drop what does not fit, so lmkit must do the same work.
CUT = ("--long-texts", "cut")


@dataclass(frozen=True)
class Timing:
    lines: list[str]
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def timed(*arguments: object) -> Timing:
    """Runs Python with these arguments."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE
    ) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Timing(output.removesuffix("\n").split("\n"), time.perf_counter() - began, peak)


def race(systems: dict[str, tuple], rounds: int) -> dict[str, Timing]:
    """Medians. The first system also runs last, to even out a drift in the machine's speed."""
    runs: dict[str, list[Timing]] = {name: [] for name in systems}
    for name in [*systems] * rounds + [next(iter(systems))]:
        runs[name].append(timed(*systems[name]))
    return {
        name: Timing(
            each[0].lines, median(run.seconds for run in each), max(run.gigabytes for run in each)
        )
        for name, each in runs.items()
    }


def mixed_texts(articles: Path, count: int, words: tuple[int, int] = (4, 128)) -> list[str]:
    """Runs of words whose lengths are evenly spread on a logarithmic scale."""
    text, rng, (least, most) = articles.read_text("utf-8").split(), random.Random(0), words
    starts = (rng.randrange(len(text)) for _ in range(count))
    return [" ".join(text[n : n + int(least * (most / least) ** rng.random())]) for n in starts]
