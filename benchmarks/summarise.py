"""Times `lmkit generate` against transformers on news articles, and compares their texts.

    python benchmarks/summarise.py ARTICLES [--count 16]

Each system is timed as a whole process, loading included, on the same threads. transformers gets
the batch size that was fastest in a trial on the first few articles. Use an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, BEAM, BLOCKED = "facebook/bart-large-cnn", 5, 3


def run_transformers(articles: Path, batch_size: int) -> None:
    """The peer's process: summaries on standard output, then the seconds without loading."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForSeq2SeqLM.from_pretrained(MODEL),
    )
    lines = articles.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    order = sorted(range(len(lines)), key=lambda number: len(lines[number]))
    summaries, began = {}, time.perf_counter()
    for start in range(0, len(order), batch_size):
        numbers = order[start : start + batch_size]
        batch = tokenizer(
            [lines[n] for n in numbers],
            padding=True,
            truncation=True,
            max_length=1024,
            return_tensors="pt",
        )
        outputs = model.generate(**batch, num_beams=BEAM, no_repeat_ngram_size=BLOCKED)
        summaries.update(
            zip(numbers, tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True)
        )
    for number in range(len(lines)):
        print(summaries[number].replace("\n", " "))
    print(time.perf_counter() - began)


def timed(*command: object) -> tuple[list[str], float, float]:
    """A process's output lines, seconds and peak gigabytes."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    unit = 1 if sys.platform == "darwin" else 1024
    return (
        output.removesuffix("\n").split("\n"),
        time.perf_counter() - began,
        usage.ru_maxrss * unit / 1e9,
    )


def compare(options: argparse.Namespace, folder: Path) -> None:
    lines = options.articles.read_text(encoding="utf-8").split("\n")
    trial, chosen = folder / "trial.txt", folder / "articles.txt"
    for path, count in ((trial, max(options.batch_sizes)), (chosen, options.count)):
        path.write_text("".join(f"{line.strip()}\n" for line in lines[:count]), encoding="utf-8")

    trials = {
        size: float(timed(__file__, trial, "--peer", size)[0][-1]) for size in options.batch_sizes
    }
    print(
        "transformers' trial:",
        ", ".join(f"batch {size} {each:.1f} s" for size, each in trials.items()),
    )
    best = min(trials, key=trials.__getitem__)

    # lmkit runs before and after the peer, so that a change in the machine's speed shows.
    generate = (
        "-m",
        "lmkit_cli",
        "generate",
        "--model",
        MODEL,
        "--beam",
        BEAM,
        "--no-repeat-ngram",
        BLOCKED,
    )
    before = timed(*generate, "--device", "cpu", "--input", chosen)
    theirs, their_seconds, their_memory = timed(__file__, chosen, "--peer", best)
    after = timed(*generate, "--device", "cpu", "--input", chosen)
    same = sum(ours == peers for ours, peers in zip(after[0], theirs[:-1], strict=True))
    print(f"transformers, batch {best}: {their_seconds:.1f} s, {their_memory:.2f} GB")
    print(f"lmkit: {before[1]:.1f} s and {after[1]:.1f} s, {after[2]:.2f} GB")
    print(
        f"speed-up: {2 * their_seconds / (before[1] + after[1]):.2f}; same text: "
        f"{same} of {options.count}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("articles", type=Path, help="a file with an article a line")
    parser.add_argument("--count", type=int, default=16, help="articles to summarise")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 4], help="for transformers to try"
    )
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        run_transformers(arguments.articles, arguments.peer)
    else:
        with tempfile.TemporaryDirectory() as name:
            compare(arguments, Path(name))
