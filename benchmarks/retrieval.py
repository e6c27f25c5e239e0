"""Times embedding against sentence-transformers, and measures the memory of a large search.

    python benchmarks/retrieval.py embed ARTICLES
    python benchmarks/retrieval.py search

The texts to embed are runs of 4 to 128 words from articles, evenly spread on a logarithmic scale.
Whole processes are timed, and the peer has the batch size that was fastest in a trial. The search
is over random vectors, and its memory is what the process holds beside mapped files (Linux only).
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import CUT, LMKIT, mixed_texts, race, timed

MODEL, BATCH_SIZES = "sentence-transformers/all-MiniLM-L6-v2", (8, 16, 32, 64)


def peer(model: str, path: str, output: str, *sizes: str) -> None:
    """Saves the vectors, and prints the fastest of the batch sizes."""
    from sentence_transformers import SentenceTransformer

    encoder, seconds = SentenceTransformer(model, device="cpu"), {}
    texts = [json.loads(line)["text"] for line in Path(path).read_text("utf-8").splitlines()]
    for size in sizes:
        began = time.perf_counter()
        vectors = encoder.encode(texts, batch_size=int(size))
        seconds[size] = time.perf_counter() - began
    np.save(output, vectors)
    print(min(seconds, key=seconds.get))


def embed(options: argparse.Namespace, folder: Path) -> None:
    texts = mixed_texts(options.articles, options.count)
    # Neighbours in length, so that the trial's batches have as little padding as the real ones.
    middle = sorted(texts, key=len)[3 * len(texts) // 4 :][:256]
    every, trial, ours, theirs = (folder / x for x in ("a.jsonl", "t.jsonl", "a.npy", "b.npy"))
    for path, lines in ((every, texts), (trial, middle)):
        path.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    (size,) = timed(__file__, "peer", options.model, trial, theirs, *BATCH_SIZES).lines
    own = (*LMKIT, "predict", "--model", options.model, "--input", every, "--output", ours)
    systems = {
        "lmkit": (*own, *CUT, "--overwrite", "--device", "cpu"),
        "peer": (__file__, "peer", options.model, every, theirs, size),
    }
    lmkit, other = race(systems, options.rounds).values()
    gap = np.abs(np.load(ours) - np.load(theirs)).max()
    print(f"lmkit {lmkit}; sentence-transformers, batch {size}, {other}")
    print(f"ratio {other.seconds / lmkit.seconds:.2f}; vectors within {gap:.0e}")


def search(options: argparse.Namespace, folder: Path) -> None:
    from lmkit.pipeline.search_index import Index, Passage, write_index

    queries, rng = folder / "queries.txt", np.random.default_rng(0)
    queries.write_text("".join(f"Where is number {n}?\n" for n in range(options.queries)))
    command = (*LMKIT, "search", "--model", options.model, "--input", queries, "--device", "cpu")
    timed(*command, "--corpus", queries, "--index", folder / "small")
    small = Index(folder / "small")
    rows, width = 10_000, small.vectors.shape[1]
    batches = (
        (
            [Passage(number, {"text": "A text."}, 0, 7) for number in range(first, first + rows)],
            rng.standard_normal((rows, width), np.float32),
        )
        for first in range(0, options.count, rows)
    )
    write_index(folder / "large", batches, small.made_from, small.settings)
    began, peak = time.perf_counter(), 0
    arguments = [sys.executable, *command, "--index", folder / "large", "--output", folder / "out"]
    with subprocess.Popen(arguments) as process:
        while process.poll() is None:
            held = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(held[1]) * 1024 if held else 0)
            time.sleep(0.005)
    if process.returncode:
        sys.exit("the search failed")
    size, seconds = Index(folder / "large").vectors.nbytes, time.perf_counter() - began
    print(
        f"{seconds:.1f} s; {peak / 1e9:.2f} GB beside mapped files; vectors of {size / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    jobs = parser.add_subparsers(required=True)
    embedding, searching = jobs.add_parser("embed"), jobs.add_parser("search")
    embedding.add_argument("articles", type=Path)
    embedding.add_argument("--count", type=int, default=20_000)
    embedding.add_argument("--rounds", type=int, default=1)
    embedding.set_defaults(job=embed)
    searching.add_argument("--count", type=int, default=1_000_000)
    searching.add_argument("--queries", type=int, default=1000)
    searching.set_defaults(job=search)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.job(options, Path(folder))


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["peer"] else main()
