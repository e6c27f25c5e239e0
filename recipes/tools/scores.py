"""Picks figures out of runs' logs, and out of `score` and `inspect`. KEYS are joined by /."""

import json
import math
import sys
from pathlib import Path


def _best_line(key: str, run: Path) -> dict:
    lines = map(json.loads, (run / "metrics.jsonl").read_text("utf-8").splitlines())
    validations = [line for line in lines if line["split"] == "valid"]
    if key == "perplexity":
        return {key: math.exp(min(line["nll_loss"] for line in validations))}
    return max(validations, key=lambda line: line[key])


def _show(keys: str, figures: dict) -> None:
    print("/".join(f"{figures[key]:.2f}" for key in keys.split("/")))


def best(keys: str, run: str) -> None:
    _show(keys, _best_line(keys.split("/")[-1], Path(run)))


def best_run() -> None:
    comparison = json.load(sys.stdin)
    print(comparison["best_run"] or sys.exit(f"error: {comparison['verdict']}"))


def mean() -> None:
    _show("mean", json.load(sys.stdin)["settings"][0])


def pick(keys: str) -> None:
    _show(keys, json.load(sys.stdin))
