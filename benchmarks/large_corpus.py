"""How preprocessing and the start of training grow with the corpus.

    python benchmarks/large_corpus.py TEXT [--megabytes 100 1000]

TEXT is repeated to each size. The tokenizer is trained afresh each time.
"""

import argparse
import tempfile
from pathlib import Path

from common import LMKIT, timed

FIRST_UPDATE = ["--max-update", 10, "--batch-size", 4, "--stop-time-hours", 0]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
options = parser.parse_args()
text = options.text.read_bytes()

for megabytes in options.megabytes:
    with tempfile.TemporaryDirectory() as name:
        corpus, data = Path(name, "corpus.txt"), Path(name, "data")
        with corpus.open("wb") as file:
            file.writelines([text] * round(megabytes * 1e6 / len(text)))
        timing = timed(
            *LMKIT, "preprocess", "--train", corpus, "--destdir", data, "--vocab-size", 8000
        )
        print(f"{corpus.stat().st_size / 1e6:.0f} MB: preprocess {timing}", flush=True)
        for arch in ("bert-tiny", "bart-tiny"):
            run = ("--arch", arch, "--save-dir", Path(name, arch), *FIRST_UPDATE)
            timing = timed(*LMKIT, "pretrain", data, *run)
            print(f"  {arch}: start, one update and a save {timing}", flush=True)
