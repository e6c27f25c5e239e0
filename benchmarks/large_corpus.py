"""How preprocessing and the start of training grow with the corpus.

    python benchmarks/large_corpus.py TEXT [--megabytes 100 1000]

TEXT is repeated to each size. The tokenizer is trained afresh each time.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from summarise import timed

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
options = parser.parse_args()
text = options.text.read_bytes()

for megabytes in options.megabytes:
    with tempfile.TemporaryDirectory() as name:
        corpus, data, run = (Path(name, each) for each in ("corpus.txt", "data", "run"))
        with corpus.open("wb") as file:
            file.writelines([text] * round(megabytes * 1e6 / len(text)))
        _, seconds, memory = timed(
            "-m",
            "lmkit_cli",
            "preprocess",
            "--train",
            corpus,
            "--destdir",
            data,
            "--vocab-size",
            8000,
        )
        print(
            f"{corpus.stat().st_size / 1e6:.0f} MB: preprocess {seconds:.0f} s, {memory:.2f} GB",
            flush=True,
        )
        for arch in ("bert-tiny", "bart-tiny"):
            first_update = (
                "--max-update",
                10,
                "--batch-size",
                4,
                "--stop-time-hours",
                0,
                "--save-dir",
                run,
            )
            _, seconds, memory = timed(
                "-m", "lmkit_cli", "pretrain", data, "--arch", arch, *first_update
            )
            print(
                f"  {arch}: start, one update and a save {seconds:.1f} s, {memory:.2f} GB",
                flush=True,
            )
            shutil.rmtree(run)
