"""The speed of all that feeds a model: python benchmarks/feeding.py TEXT [TOKENIZER...]

TEXT is a corpus of ten megabytes or more. Each TOKENIZER names a model.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import LMKIT, timed

import lmkit
from lmkit.data.store import DataFolder
from lmkit.interop.locate import load_bundle, load_tokenizer
from lmkit.tasks.base import task_of
from lmkit.text.lines import read_lines

text, *tokenizers = sys.argv[1:]
megabytes, lines = Path(text).stat().st_size / 1e6, list(filter(str.strip, read_lines(Path(text))))
print(f"lmkit --help: {np.median([timed(*LMKIT, '--help').seconds for _ in range(5)]):.2f} s")

with tempfile.TemporaryDirectory() as name:
    data = lmkit.preprocess(train=text, destdir=Path(name, "data"), vocab_size=8000)
    for number, tokenizer in enumerate([str(data), *tokenizers]):
        backend, began = load_tokenizer(tokenizer).backend, time.perf_counter()
        for start in range(0, len(lines), 2000):
            backend.encode_batch_fast(lines[start : start + 2000], add_special_tokens=False)
        theirs, began = time.perf_counter() - began, time.perf_counter()
        lmkit.preprocess(train=text, tokenizer=tokenizer, destdir=Path(name, str(number)))
        ours = time.perf_counter() - began
        kind = type(backend.model).__name__
        print(
            f"preprocess, {kind}: {megabytes / ours:.1f} MB/s, {theirs / ours:.0%} of the library's"
        )

    for arch, length, size in (("gpt", 512, 8), ("bert", 128, 32), ("bart", 512, 8)):
        options = {
            "tokens_per_sample": length,
            "batch_size": size,
            "max_update": 4,
            "log_interval": 2,
        }
        run = lmkit.pretrain(data, arch=f"{arch}-mini", **options, save_dir=Path(name, arch))
        trained = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])[
            "tokens_per_second"
        ]
        examples = task_of(load_bundle(str(run))).examples(DataFolder(data).open("train"))
        batches, began = (
            np.random.default_rng(0).integers(len(examples), size=(100, size)),
            time.perf_counter(),
        )
        tokens = sum(examples.batch(1, 1, indices).input_tokens for indices in batches)
        rate = tokens / (time.perf_counter() - began)
        print(f"{arch}: {rate:,.0f} tokens/s from one core, {trained / rate:.1%} of a mini update")
