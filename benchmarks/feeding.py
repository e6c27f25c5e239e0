"""The speed of all that feeds a model: python benchmarks/feeding.py TEXT [TOKENIZER...]

TEXT is a corpus of about ten megabytes or more. Each TOKENIZER names a model.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import lmkit
from lmkit.checkpoints.loading import load_bundle, load_tokenizer
from lmkit.data.examples import Examples
from lmkit.data.store import DataFolder
from lmkit.io.readers.lines import read_lines
from lmkit.tasks.base import task_of

ROUNDS = 5
text, *tokenizers = sys.argv[1:]
megabytes, lines = Path(text).stat().st_size / 1e6, list(filter(str.strip, read_lines(Path(text))))


def preprocessing(tokenizer: str) -> tuple[float, float]:
    """Megabytes a second, and their share of what the library alone encodes."""
    backend, began = load_tokenizer(tokenizer).backend, time.perf_counter()
    for start in range(0, len(lines), 2000):
        backend.encode_batch_fast(lines[start : start + 2000], add_special_tokens=False)
    theirs, began = time.perf_counter() - began, time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        lmkit.preprocess(train=text, tokenizer=tokenizer, destdir=Path(name, "data"))
        ours = time.perf_counter() - began
    return megabytes / ours, theirs / ours


def feeding(examples: Examples, size: int) -> float:
    """Tokens a second."""
    batches = np.random.default_rng(0).integers(len(examples), size=(100, size))
    began = time.perf_counter()
    tokens = sum(examples.batch(1, 1, indices).input_tokens for indices in batches)
    return tokens / (time.perf_counter() - began)


with tempfile.TemporaryDirectory() as name:
    data = lmkit.preprocess(train=text, destdir=Path(name, "data"), vocab_size=8000)
    for tokenizer in [str(data), *tokenizers]:
        rate, share = np.median([preprocessing(tokenizer) for _ in range(ROUNDS)], axis=0)
        kind = type(load_tokenizer(tokenizer).backend.model).__name__
        print(f"preprocess, {kind}: {rate:.1f} MB/s, {share:.0%} of the library's")

    for arch, length, size in (("gpt", 512, 8), ("bert", 128, 32), ("bart", 512, 8)):
        options = {"tokens_per_sample": length, "batch_size": size, "save_dir": Path(name, arch)}
        run = lmkit.pretrain(data, arch=f"{arch}-mini", max_update=4, log_interval=2, **options)
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        examples = task_of(load_bundle(str(run))).examples(DataFolder(data).open("train"))
        rate = median(feeding(examples, size) for _ in range(ROUNDS))
        share = last["tokens_per_second"] / rate
        print(f"{arch}: {rate:,.0f} tokens/s from one core, {share:.1%} of a mini update")
