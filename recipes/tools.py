"""Small helpers of the recipes.

best KEYS RUN...    the figures, such as exact_match/f1, of the validation that is best by the last
best-run KEY RUN... the run that has that validation
pick KEYS           those figures from `lmkit score --json` on standard input
lead N              each input line's first N sentences
rest                each input line without its first sentence
chart TABLE PNG     a bar chart for each task, from lines of: row, task, figure
"""

import json
import math
import sys
from pathlib import Path

from lmkit.readers.lines import STDIN, read_lines
from lmkit.tokenization.sentences import split_sentences


def best_validation(key: str, runs: tuple[str, ...]) -> dict:
    lines = [
        json.loads(line) | {"run": run}
        for run in runs
        for line in read_lines(Path(run, "metrics.jsonl"))
    ]
    lines = [line for line in lines if line["split"] == "valid"]
    if key == "perplexity":
        best = min(lines, key=lambda line: line["nll_loss"])
        return best | {key: math.exp(best["nll_loss"])}
    return max(lines, key=lambda line: line[key])


def show(keys: str, figures: dict) -> None:
    print("/".join(f"{figures[key]:.2f}" for key in keys.split("/")))


def sentences(part: slice) -> None:
    sys.stdout.reconfigure(encoding="utf-8")
    for line in read_lines(STDIN):
        print("".join(split_sentences(line)[part]).strip())


def chart(table: str, picture: str) -> None:
    from matplotlib.figure import Figure

    tasks: dict[str, dict[str, float]] = {}
    for row, task, figure in (line.split("\t") for line in read_lines(Path(table))):
        tasks.setdefault(task, {})[row] = float(figure)
    drawing = Figure(figsize=(2.5 + 3 * len(tasks), 4), dpi=110, layout="tight")
    panels = drawing.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    for axes, (task, figures) in zip(panels, tasks.items(), strict=True):
        axes.bar_label(axes.barh(list(figures), list(figures.values())), fmt="%.1f", padding=2)
        axes.set_title(task)
        axes.margins(x=0.2)
    panels[0].invert_yaxis()
    drawing.savefig(picture)


COMMANDS = {
    "best": lambda keys, *runs: show(keys, best_validation(keys.split("/")[-1], runs)),
    "best-run": lambda key, *runs: print(best_validation(key, runs)["run"]),
    "pick": lambda keys: show(keys, json.load(sys.stdin)),
    "lead": lambda count: sentences(slice(int(count))),
    "rest": lambda: sentences(slice(1, None)),
    "chart": chart,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
