"""This checkout beside an earlier commit: the same summaries, and the speed of both.

    python benchmarks/against_release.py COMMIT generate pretrain --articles FILE

It ends with an error if a result differs. Both run with the packages that are installed here.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import race, timed
from training import random_corpus

ROOT = Path(__file__).resolve().parent.parent
LONGEST_ARTICLE = 650


def command_in(tree: Path) -> tuple[str, str]:
    start = f"import sys; sys.path.insert(0, {str(tree)!r}); import cli.main; cli.main.start()"
    return "-c", start


def generate(old: tuple, new: tuple, folder: Path, options: argparse.Namespace) -> None:
    lines = options.articles.read_text("utf-8").splitlines(keepends=True)
    # Releases read a text that does not fit in different ways.
    articles = [line for line in lines if len(line.split()) <= LONGEST_ARTICLE][: options.count]
    (folder / "articles").write_text("".join(articles), "utf-8")
    search = ("--model", "facebook/bart-large-cnn", "--beam", 5, "--no-repeat-ngram", 3)
    run = ("generate", *search, "--input", folder / "articles")
    theirs, ours = race({"old": (*old, *run), "new": (*new, *run)}, options.rounds).values()
    if theirs.lines != ours.lines:
        sys.exit("the summaries differ")
    print(f"{len(ours.lines)} equal summaries; before: {theirs}; now: {ours}")


def pretrain(old: tuple, new: tuple, folder: Path, options: argparse.Namespace) -> None:
    run = ("pretrain", random_corpus(folder, 30522, 50_000), "--arch", "bert-base")
    run += ("--batch-size", 16, "--tokens-per-sample", 128, "--max-update", 5, "--log-interval", 1)
    rates: dict[tuple, list[float]] = {old: [], new: []}
    for command in [old, new, new, old] * options.rounds:
        with tempfile.TemporaryDirectory() as saved:
            timed(*command, *run, "--save-dir", saved)
            lines = Path(saved, "metrics.jsonl").read_text().splitlines()[1:]
        rates[command] += [json.loads(line)["tokens_per_second"] for line in lines]
    print(f"bert-base, tokens/s; before: {median(rates[old]):.1f}; now: {median(rates[new]):.1f}")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (generate, pretrain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--articles", type=Path, help="for generate: an article a line")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        if Path(tree, "setup.py").exists():  # Without its kernels it would be far slower.
            build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            subprocess.run(build, cwd=tree, check=True)
        for name in options.checks:
            with tempfile.TemporaryDirectory() as folder:
                checks[name](command_in(Path(tree)), command_in(ROOT), Path(folder), options)
