"""Time and memory to start and to resume training on a made-up corpus of a billion examples.

    python benchmarks/billion.py FOLDER [--examples 1000000000]

The corpus has sentences of 100 tokens, all zeros, in a sparse file. Its index takes 9 bytes an
example in FOLDER. Each sentence is one example, so the index of examples, which lmkit derives once
for a corpus, is a link to that of sentences. Each figure is for a whole process, which makes one
update and saves.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from common import LMKIT, timed

from lmkit.data.store import _sampled_digest

SENTENCE, DOCUMENT, AT_ONCE = 100, 50, 10**7
OPTIONS = ("--tokens-per-sample", SENTENCE + 3, "--max-tokens", 1000, "--stop-time-hours", 0)


def make_corpus(data: Path, count: int) -> None:
    (text := data.with_name("text")).write_text("A small text. It gives a tokenizer.\n")
    timed(*LMKIT, "preprocess", "--train", text, "--destdir", data)
    with (data / "train.text.bin").open("wb") as tokens:
        tokens.truncate(2 * SENTENCE * count)
    with (
        (data / "train.text.idx").open("wb") as offsets,
        (data / "train.opens_document.bin").open("wb") as opens,
    ):
        for start in range(0, count, AT_ONCE):
            numbers = np.arange(start, min(start + AT_ONCE, count))
            (SENTENCE * numbers).tofile(offsets)
            (numbers % DOCUMENT == 0).tofile(opens)
        np.array([SENTENCE * count]).tofile(offsets)
    manifest = json.loads((data / "manifest.json").read_text())
    entry = manifest["splits"]["train"]
    entry["records"] = entry["columns"]["opens_document"]["size"] = count
    entry["columns"]["text"]["size"] = SENTENCE * count
    entry["files"] = {name: _sampled_digest(data / f"train.{name}") for name in entry["files"]}
    (data / "manifest.json").write_text(json.dumps(manifest))
    (derived := data / "derived").mkdir()
    (SENTENCE * np.r_[0:count:DOCUMENT, count]).tofile(derived / f"{entry['digest']}.documents.i64")
    (derived / f"{entry['digest']}.chunks{SENTENCE}.i64").hardlink_to(data / "train.text.idx")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--examples", type=int, default=10**9)
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
    make_corpus(data := Path(scratch, "data"), options.examples)
    command = (*LMKIT, "pretrain", data, *OPTIONS, "--save-dir", run := Path(scratch, "run"))
    for arch in ("bert-tiny", "gpt-tiny"):
        shutil.rmtree(run, ignore_errors=True)
        start, resumed = (timed(*command, "--arch", arch) for _ in range(2))
        print(f"{arch}: starts in {start}; resumes in {resumed}", flush=True)
